"""Turns the program for one token into that for all positions side by side, a position to a lane.

Under a causal mask, a token's attention over its cache reads just what the tokens ahead of it have
written. So each attention becomes one over those lanes, and the caches go. All else stays as the
file has it, whatever the architecture.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from ..errors import ModelError
from ..graph.decoder import Decoder
from ..graph.ops.across_lanes import CausalAttention, Heads, RememberingAttention
from ..graph.ops.activations import Softmax, Unary
from ..graph.ops.arithmetic import BroadcastTo
from ..graph.ops.indexing import UpdateSlice
from ..graph.ops.joining import Tile
from ..graph.ops.linear import BatchMatMul
from ..graph.ops.logic import Cast, Select
from ..graph.ops.lookup import Gather
from ..graph.ops.next_tokens import Squeeze
from ..graph.ops.slicing import Selection
from ..graph.ops.views import View
from ..graph.value import Value, constant
from ..kernels.arrays import Array
from .passes.attention import scaled_by
from .passes.rewriting import Context, named, new_node, rewritten, scalar, viewed
from .program import Node, Program, is_sum, origin_of, site_of
from .sights import Sight, computed

_MOVING = View | Selection | BroadcastTo | Tile | Cast


def side_by_side(program: Program, decoder: Decoder) -> Program:
    program = rewritten(program, _Joiner(program, decoder).attention)
    inputs = {value: value.tensor for value in program.inputs}
    for node in program.nodes:
        if any(
            inputs.get(v) in (*decoder.caches, decoder.mask)
            for v in node.present_inputs
            if v in inputs
        ):
            _refuse(node, "uses a cache or the mask outside of attention")
    return program


def _refuse(node: Node, problem: str) -> NoReturn:
    raise ModelError(f"its positions cannot run side by side: {node.label} {problem}")


def squeeze_of(nodes: Sequence[Node]) -> Squeeze | None:
    """What these do to their values, in this order, if that is factors and one tanh at most."""
    factor, inner = 1.0, None
    for node in nodes:
        if scaled := scaled_by(node):
            factor *= scaled[1]
        elif is_tanh(node) and inner is None:
            inner, factor = factor, 1.0
        elif not isinstance(node.op, View):
            return None
    return Squeeze(factor) if inner is None else Squeeze(inner * factor, factor)


def is_tanh(node: Node) -> bool:
    return isinstance(node.op, Unary) and node.op.formula.function is np.tanh


class _Joiner:
    def __init__(self, program: Program, decoder: Decoder) -> None:
        self._decoder, self._program = decoder, program
        inputs = {value.tensor: value for value in program.inputs}
        self._position, self._mask = inputs[decoder.position], inputs.get(decoder.mask)
        self._caches = {inputs[index] for index in decoder.caches}
        self._producers, self._sights = program.producers(), dict[object, Sight]()
        # What follows from the position and the mask alone.
        self._placed = {self._position, self._mask}
        for node in program.nodes:
            if (
                all(v in self._placed or v.is_constant for v in node.present_inputs)
                and node.present_inputs
            ):
                self._placed.update(node.outputs)

    def _is_placed(self, value: Value) -> bool:
        return value in self._placed or value.is_constant

    def _source(self, node: Node) -> Value | None:
        """The one input that depends on the tokens."""
        sources = {value for value in node.present_inputs if not self._is_placed(value)}
        return sources.pop() if len(sources) == 1 else None

    def _from_cache(self, value: Value) -> list[Node]:
        """The nodes from the one that writes a cache up to this value, if they only move it."""
        chain = list[Node]()
        while node := self._producers.get(value):
            chain.insert(0, node)
            if isinstance(node.op, UpdateSlice):
                return chain if node.operand() in self._caches else []
            moves = isinstance(node.op, _MOVING) and len(node.outputs) == 1
            if not (source := self._source(node)) or not (moves or scaled_by(node)):
                break
            value = source
        return []

    def _back_to(self, family: type, value: Value, last: Node) -> list[Node]:
        """The nodes from one of that family up to this value."""
        chain = list[Node]()
        while not (chain and isinstance(chain[0].op, family)):
            source = self._source(chain[0]) if chain else value
            if source not in self._producers or len(chain) > 32:
                _refuse(last, "reads a cache, but is not the product of an attention's weights")
            chain.insert(0, self._producers[source])
        return chain

    def attention(self, node: Node, context: Context) -> Sequence[Node] | None:
        if not isinstance(node.op, BatchMatMul) or not (
            values := self._from_cache(node.operand(1))
        ):
            return None
        source = origin_of(node.operand(), self._producers)
        if not source or not isinstance(softmax := source.op, Softmax):
            return None
        first, *between = self._back_to(BatchMatMul, source.operand(), node)
        keys, rows = self._from_cache(first.operand(1)), node.operand().shape
        assert isinstance(first.op, BatchMatMul)
        is_plain = keys and not (first.op.adjoint[0] or node.op.adjoint[0])
        is_whole = first.operand().shape[:-2] == first.op.batch and rows[:-2] == node.op.batch
        sizes = first.outputs[0].shape[-2:], first.outputs[0].size, source.operand().shape[-1]
        if not (is_plain and is_whole and sizes == (rows[-2:], math.prod(rows), rows[-1])):
            _refuse(node, "is an attention whose layout is not supported")
        heads = Heads(
            math.prod(rows[:-2]), rows[-2], first.operand().shape[-1], node.outputs[0].shape[-1]
        )
        squeeze, of_values = (
            self._squeeze(keys, between, softmax.beta),
            self._squeeze(values, [], 1),
        )
        if not squeeze or of_values != Squeeze():
            _refuse(node, "is an attention whose scores are changed in a way that is not supported")
        sight = self._sight(first.outputs[0], between, source.operand(), heads, softmax.beta)
        op = CausalAttention(heads, sight, *squeeze, *node.op.outputs[0])
        key = self._written(keys, first.op.batch, first.op.adjoint[1])
        value = self._written(values, node.op.batch, not node.op.adjoint[1])
        inputs = [first.operand(), key[-1].outputs[0], value[-1].outputs[0], self._position]
        fused = new_node(
            RememberingAttention(op) if self._decoder.remembers else op, inputs, source
        )
        return [*key, *value, replace(named("Attention", fused), outputs=node.outputs)]

    def _squeeze(
        self, cache: Sequence[Node], between: Sequence[Node], beta: float
    ) -> Squeeze | None:
        """Masks are sums and choices, and must come behind any tanh."""
        masks = [n for n in between if isinstance(n.op, Select) or is_sum(n)]
        if masks and any(map(is_tanh, between[between.index(masks[0]) :])):
            return None
        squeeze = squeeze_of([*filter(scaled_by, cache), *(n for n in between if n not in masks)])
        return squeeze and Squeeze(squeeze.factor * beta, squeeze.cap * beta)

    def _sight(
        self, scores: Value, between: Sequence[Node], end: Value, heads: Heads, beta: float
    ) -> Sight:
        """Layers that mask alike share one."""
        sides = (v for node in between for v in node.present_inputs if self._is_placed(v))
        key = (
            heads[:2],
            beta,
            *(type(n.op) for n in between),
            *(v if scalar(v) is None else scalar(v) for v in sides),
        )
        if key not in self._sights:
            nodes = [node for node in self._program.nodes if node.outputs[0] in self._placed]
            masking = Program([*nodes, *between], [], [end]).pruned()
            self._sights[key] = Sight(masking, self._position, self._mask, scores, heads[:2], beta)
        return self._sights[key]

    def _written(self, chain: Sequence[Node], batch: Sequence[int], is_by_row: bool) -> list[Node]:
        """Nodes that give what the token adds to a product's operand, with a row for each head."""
        writer, *moves = chain
        (cache, update, start), context = writer.present_inputs, self._decoder.context
        axes = [axis for axis, size in enumerate(update.shape) if size != cache.shape[axis]]
        places = np.array([0, 1, context - 1])
        placing = (
            Program(self._program.nodes, [], [start]).pruned() if start in self._placed else None
        )
        starts = computed(placing, {self._position: places}, len(places)) if placing else None
        if len(axes) != 1 or starts is None or not np.array_equal(starts[:, axes[0]], places):
            _refuse(writer, "does not write its cache at the token's position")

        def traced(marks: Array) -> Array:
            """Where marks on the cache end up, as (heads, positions, features)."""
            found = np.broadcast_to(marks.astype(cache.dtype), (1, *cache.shape))
            for node in moves:
                step = partial(computed, Program([node], [], node.outputs), lanes=1)
                found = found if scaled_by(node) else step({self._source(node): found})
            found = found.reshape(chain[-1].outputs[0].shape)
            found = found if is_by_row else found.swapaxes(-1, -2)
            return np.broadcast_to(found, (*batch, *found.shape[-2:])).reshape(
                -1, *found.shape[-2:]
            )

        slots = traced(np.indices(cache.shape, sparse=True)[axes[0]])
        cells = traced(np.arange(update.size).reshape(update.shape))
        if (slots != np.arange(slots.shape[1])[:, None]).any() or (cells != cells[:, :1]).any():
            _refuse(chain[-1], "reads a cache in an order that is not supported")
        flat, picks = (
            viewed(update, (update.size,), writer),
            cells[:, 0].astype(np.int32).reshape(-1),
        )
        if np.array_equal(picks, np.arange(update.size)):
            return [flat]
        inputs = [*flat.outputs, constant(picks)]
        return [flat, new_node(Gather(site_of(*inputs)), inputs, writer)]
