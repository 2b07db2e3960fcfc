"""Computes a LoRA layer as `x @ W + (x @ A) @ B`, which never forms `W + A @ B` or its gradient.

Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models". The factors are `up` and
`down`: for W of (inputs, outputs), A is `up` and B is `down`. For the usual W of (outputs, inputs),
the layer computes `x @ W.T + (x @ down.T) @ up.T`.

In one case the sum exists already: the trainer may keep it in W, rounded to the file's type. The
branch then adds nothing to the output, and only provides the gradients of the two factors.

A layer's inputs are (x, weights, bias, addend), where the addend is a residual that its kernel adds
to the output. The branch's result is passed there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...graph.ops.base import Call, fill_zeros
from ...graph.ops.linear import Dense, MatMulTransposedWeights, MatMulWeights
from ...graph.ops.lora import LoRAWeights
from ...graph.ops.views import View
from ...graph.value import Value
from ...kernels.epilogue import Epilogue
from ..program import Node, make_site
from .rewriting import RewriteContext, make_node, make_reshape_node, replace_node


def split_adapter(node: Node, context: RewriteContext) -> Sequence[Node] | None:
    """Replace a layer with adapted weights by the frozen layer plus a low-rank branch."""
    # `varies` means that a value depends on the samples. The branch is computed from the input, so
    # the input must vary whenever the output does.
    if not isinstance(node.op, Dense) or node.operand().varies != node.outputs[0].varies:
        return None
    adapter = find_adapter_node(node.operand(1), context.get_producer)
    return _make_low_rank_branch(node, node.op, adapter) if adapter else None


def find_adapter_node(weights: Value, get_producer: Callable[[Value], Node | None]) -> Node | None:
    """Return the `LoRAWeights` node that computes these weights. Sparse weights give None."""
    node = get_producer(weights)
    while node and isinstance(node.op, View) and node.operand().shape == weights.shape:
        node = get_producer(node.operand())
    if node and isinstance(node.op, LoRAWeights) and node.op.mask is None:
        return node
    return None


class _GradientOnlyFilters(MatMulTransposedWeights):
    """A product that adds nothing in the forward pass, but has the usual gradients.

    It ends the low-rank branch when the adapter is already merged into the rounded base weights.
    """

    def prepared_elements(self, lanes: int, is_reused: bool) -> int:
        """Return 0: with no forward product, no weights need to be prepacked."""
        return 0

    def apply(self, c: Call, finish: Epilogue) -> None:
        """Output only the residual addend, or zeros if there is none."""
        if finish.addend is None:
            fill_zeros(c, c.y)
        else:
            c.backend.copy(finish.addend.reshape(c.y.shape), c.y)


class _GradientOnlyMatrix(_GradientOnlyFilters, MatMulWeights):
    """`_GradientOnlyFilters` for weights in the layout (inputs, outputs)."""


def _make_low_rank_branch(node: Node, op: Dense, adapter: Node) -> Sequence[Node]:
    """Return the branch's two products, then the base layer, which adds the branch's result."""
    base, up, down = adapter.present_inputs
    is_matrix = isinstance(op, MatMulWeights)
    first_factor, second_factor = (up, down) if is_matrix else (down, up)
    product_type = MatMulWeights if is_matrix else MatMulTransposedWeights
    x = node.operand()
    nodes = []
    if base.is_derived:  # `base` is the rounded sum of the frozen weights and `up @ down`.
        # So the base layer gives the whole output, and the whole gradient of `x`.
        stop_gradient = replace(make_reshape_node(x, x.shape, node), has_gradient=False)
        nodes.append(stop_gradient)
        x = stop_gradient.outputs[0]
        product_type = _GradientOnlyMatrix if is_matrix else _GradientOnlyFilters
    rank = up.shape[1]
    first_product = make_node(op.with_output_channels(rank), [x, first_factor], node)
    (hidden,) = first_product.outputs
    second_op = product_type(make_site(hidden, second_factor), node.outputs[0].shape)
    addend = node.input(op.addend_slot)
    second_product = make_node(second_op, [hidden, second_factor, None, addend], node)
    base_layer = node.with_input(1, base).with_input(op.addend_slot, second_product.outputs[0])
    return replace_node(node, *nodes, first_product, second_product, base_layer)
