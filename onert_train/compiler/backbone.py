"""Splits a program into its frozen backbone and the rest, so that features can be cached."""

from ..graph.value import Value
from .program import Node, Program


def split_frozen_backbone(program: Program) -> tuple[Program, Program]:
    """Return the part of the program that depends on nothing trainable, and the remaining part.

    The backbone takes the program's inputs. Its outputs, the features, are the inputs of the rest.
    """
    frozen = set(program.inputs)
    sample_independent: set[Value] = set()
    backbone_nodes = []
    remaining_nodes = []
    output_activations = _find_frozen_output_activations(program)
    for node in program.nodes:
        changing_inputs = {
            value
            for value in node.present_inputs
            if not value.is_constant and value not in sample_independent
        }
        if not changing_inputs:  # The same for all samples, so each part computes its own copy.
            sample_independent.update(node.outputs)
            backbone_nodes.append(node)
            remaining_nodes.append(node)
        elif changing_inputs <= frozen and node not in output_activations:
            frozen.update(node.outputs)
            backbone_nodes.append(node)
        else:
            remaining_nodes.append(node)
    read_later = [value for node in remaining_nodes for value in node.present_inputs]
    read_later += program.outputs
    features = list(dict.fromkeys(value for value in read_later if value in frozen))
    backbone = Program(backbone_nodes, program.inputs, features)
    remainder = Program(remaining_nodes, features, program.outputs)
    return backbone.prune(), remainder.prune()


def _find_frozen_output_activations(program: Program) -> set[Node]:
    """Return the nodes after the last layer of each output that training does not change.

    These nodes, such as a softmax, stay out of the backbone, because a loss looks through them for
    the logits.
    """
    changing = {
        value
        for node in program.nodes
        for value in node.present_inputs
        if value.trained or value.is_derived
    }
    for node in program.nodes:
        if changing.intersection(node.inputs):
            changing.update(node.outputs)
    reached = set(program.outputs) - changing
    nodes = set()
    for node in reversed(program.nodes):
        # Only layers (matrix products and convolutions) count FLOPs, so the walk stops at one.
        if reached.intersection(node.outputs) and not node.op.flops:
            nodes.add(node)
            reached.update(node.present_inputs)
    return nodes
