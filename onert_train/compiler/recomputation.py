"""Chooses the activations that the backward pass recomputes instead of keeping them in memory.

This is gradient checkpointing (Chen et al., 2016, "Training Deep Nets with Sublinear Memory Cost").

A `Value` is a tensor of the program, and `op.reads(slot)` lists the inputs, or OUTPUT, that the
gradient of input number `slot` needs.
"""

from ..graph.ops.base import OUTPUT
from ..graph.ops.quantized_weights import DequantizeConstant
from ..graph.ops.views import View
from ..graph.value import Value
from .program import Program


def find_decoded_weights(program: Program) -> set[Value]:
    """Return the float copies of compressed weights, and their views.

    They are too large to keep, so each is computed only when a step is about to read it.
    """
    decoded: set[Value] = set()
    for node in program.nodes:
        if isinstance(node.op, DequantizeConstant) or (
            isinstance(node.op, View) and node.operand() in decoded
        ):
            decoded.update(node.outputs)
    return decoded


def find_cheap_values(program: Program, requires_grad: set[Value]) -> set[Value]:
    """Return the values that are cheap to recompute from values that are kept anyway.

    Their operators run only backend kernels (`recordable`) and no matrix product (no `flops`).
    """
    saved = _find_saved_for_backward(program, requires_grad)
    cheap: set[Value] = set()
    for node in program.nodes:
        activations = [value for value in node.present_inputs if value.varies]
        if isinstance(node.op, View):
            if node.operand() in cheap:
                cheap.update(node.outputs)
        elif (
            node.op.recordable
            and not node.op.flops
            and activations
            and saved.issuperset(activations)
        ):
            cheap.update(node.outputs)
    return cheap.difference(program.outputs)


def _find_saved_for_backward(program: Program, requires_grad: set[Value]) -> set[Value | None]:
    """Return the values of the forward pass that the backward pass reads."""
    saved: set[Value | None] = set()
    for node in reversed(program.nodes):
        read_slots: set[int] = set()
        for slot, value in enumerate(node.inputs):
            if node.has_gradient and value in requires_grad:
                read_slots.update(node.op.reads(slot))
        for slot in read_slots:
            saved.update(node.outputs if slot == OUTPUT else [node.input(slot)])
        if isinstance(node.op, View) and node.outputs[0] in saved:
            saved.add(node.operand())
    return saved


def find_segment_local_values(program: Program, num_segments: int) -> set[Value]:
    """Cut the program into segments of equal memory, and return the values that stay within one.

    The last segment's values are left out, because the backward pass starts with them.
    """
    node_bytes = [sum(value.nbytes(1) for value in node.outputs) for node in program.nodes]
    total_bytes = max(1, sum(node_bytes))
    segment_of: dict[Value, int] = {}
    local: set[Value] = set()
    bytes_before = 0
    for node, size in zip(program.nodes, node_bytes, strict=True):
        segment = bytes_before * num_segments // total_bytes
        bytes_before += size
        local.difference_update(v for v in node.present_inputs if segment_of.get(v) != segment)
        segment_of.update(dict.fromkeys(node.outputs, segment))
        if segment < num_segments - 1:
            local.update(node.outputs)
    return local.difference(program.outputs)
