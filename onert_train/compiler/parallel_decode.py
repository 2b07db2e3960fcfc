"""Turns a language model's single-token decode program into one over all positions in parallel.

Under a causal mask, a token's attention over the KV cache reads just the keys and values that the
tokens up to it have written. So each position gets a lane, each attention becomes a causal
attention across the lanes, and the caches disappear. All other operators stay as the file has them,
which makes this independent of the architecture.

A lane is one run of the decode program, and axis 0 of each array counts lanes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from ..errors import ModelError
from ..graph.decoder import DecodeSignature
from ..graph.ops.activations import Softmax, Unary
from ..graph.ops.arithmetic import BroadcastTo
from ..graph.ops.causal_attention import AttentionHeads, CausalAttention, KVCacheAttention
from ..graph.ops.indexing import UpdateSlice
from ..graph.ops.joining import Tile
from ..graph.ops.linear import BatchMatMul
from ..graph.ops.lm_head import LogitScaling
from ..graph.ops.logic import Cast, Select
from ..graph.ops.lookup import Gather
from ..graph.ops.slicing import Selection
from ..graph.ops.views import View
from ..graph.value import Value, constant
from ..kernels.arrays import Array
from .attention_mask import AttentionMask, evaluate_with_numpy
from .passes.attention import match_scaling
from .passes.rewriting import (
    RewriteContext,
    apply_rewrite,
    get_scalar,
    make_node,
    make_reshape_node,
    relabel,
)
from .program import Node, Program, find_producer, is_addition, make_site

_DATA_MOVEMENT_OPS = View | Selection | BroadcastTo | Tile | Cast
_MAX_SCORE_NODES = 32  # The nodes between an attention's first product and its softmax.


def parallelize_decoder(program: Program, decoder: DecodeSignature) -> Program:
    """Return the program with every attention over a KV cache replaced by one across lanes."""
    program = apply_rewrite(program, _AttentionRewriter(program, decoder).rewrite)
    removed_tensors = (*decoder.caches, decoder.mask)
    removed_inputs = {value for value in program.inputs if value.tensor in removed_tensors}
    for node in program.nodes:
        if removed_inputs.intersection(node.present_inputs):
            _raise_unsupported(node, "uses a KV cache or the mask outside of attention")
    return program


def _raise_unsupported(node: Node, problem: str) -> NoReturn:
    raise ModelError(f"its positions cannot run in parallel: {node.label} {problem}")


def match_scale_and_soft_cap(nodes: Sequence[Node]) -> LogitScaling | None:
    """Return the scale and the tanh soft cap that this chain of nodes applies to its input.

    Return None unless the chain consists of constant factors, views and at most one tanh.
    """
    factor = 1.0
    factor_before_tanh = None
    for node in nodes:
        if scaling := match_scaling(node):
            factor *= scaling.factor
        elif is_tanh(node) and factor_before_tanh is None:
            factor_before_tanh = factor
            factor = 1.0
        elif not isinstance(node.op, View):
            return None
    if factor_before_tanh is None:
        return LogitScaling(factor)
    return LogitScaling(factor_before_tanh * factor, factor)


def is_tanh(node: Node) -> bool:
    return isinstance(node.op, Unary) and node.op.formula.function is np.tanh


def _match_score_scaling(
    cache_path: Sequence[Node], score_path: Sequence[Node], beta: float
) -> LogitScaling | None:
    """Return the scale and soft cap of attention scores, or None if other operators change them.

    The additions and selections in `score_path` are masks, and must come after any tanh.
    """
    masks = [node for node in score_path if isinstance(node.op, Select) or is_addition(node)]
    if masks and any(map(is_tanh, score_path[score_path.index(masks[0]) :])):
        return None
    cache_factors = [node for node in cache_path if match_scaling(node)]
    scaling = match_scale_and_soft_cap(
        [*cache_factors, *(node for node in score_path if node not in masks)]
    )
    if scaling is None:
        return None
    factor, cap = scaling
    return LogitScaling(factor * beta, cap * beta)


class _AttentionRewriter:
    """Matches `softmax(mask(queries @ key_cache)) @ value_cache`, and replaces it.

    In its methods, a *path* is a chain of nodes in execution order.
    """

    def __init__(self, program: Program, decoder: DecodeSignature) -> None:
        self._decoder = decoder
        self._program = program
        self._producers = program.producers()
        inputs = {value.tensor: value for value in program.inputs}
        self._position = inputs[decoder.position]
        self._mask_input = inputs.get(decoder.mask)
        self._caches = {inputs[index] for index in decoder.caches}
        self._masks: dict[object, AttentionMask] = {}
        # The values that are computed from the position and the mask input alone.
        self._positional = {self._position, self._mask_input}
        for node in program.nodes:
            if node.present_inputs and all(map(self._is_token_independent, node.present_inputs)):
                self._positional.update(node.outputs)

    def _is_token_independent(self, value: Value) -> bool:
        return value in self._positional or value.is_constant

    def _get_token_input(self, node: Node) -> Value | None:
        """Return the node's input that depends on the tokens, if there is exactly one."""
        inputs = {value for value in node.present_inputs if not self._is_token_independent(value)}
        return inputs.pop() if len(inputs) == 1 else None

    def _find_cache_path(self, value: Value) -> list[Node]:
        """Return the path from a KV cache's update to `value`, or [] if there is none.

        The nodes after the update may only move or scale the data.
        """
        path: list[Node] = []
        while node := self._producers.get(value):
            path.insert(0, node)
            if isinstance(node.op, UpdateSlice):
                return path if node.operand() in self._caches else []
            moves_data = isinstance(node.op, _DATA_MOVEMENT_OPS) and len(node.outputs) == 1
            source = self._get_token_input(node)
            if not source or not (moves_data or match_scaling(node)):
                break
            value = source
        return []

    def _find_score_path(self, softmax_input: Value, value_matmul: Node) -> list[Node]:
        """Return the path from the product of queries and keys to the softmax's input."""
        path: list[Node] = []
        value: Value | None = softmax_input
        while value in self._producers and len(path) <= _MAX_SCORE_NODES:
            node = self._producers[value]
            path.insert(0, node)
            if isinstance(node.op, BatchMatMul):
                return path
            value = self._get_token_input(node)
        _raise_unsupported(value_matmul, "reads a KV cache, but is not part of an attention")

    def rewrite(self, node: Node, context: RewriteContext) -> Sequence[Node] | None:
        """Replace the attention that ends in `node`, its product of weights and cached values."""
        if not isinstance(node.op, BatchMatMul):
            return None
        value_path = self._find_cache_path(node.operand(1))
        if not value_path:
            return None
        softmax = find_producer(node.operand(), self._producers)
        if not softmax or not isinstance(softmax.op, Softmax):
            return None
        beta = softmax.op.beta
        key_matmul, *score_path = self._find_score_path(softmax.operand(), node)
        assert isinstance(key_matmul.op, BatchMatMul)
        key_path = self._find_cache_path(key_matmul.operand(1))
        if not key_path or not _has_supported_layout(key_matmul, softmax, node):
            _raise_unsupported(node, "is an attention whose layout is not supported")

        queries = key_matmul.operand()
        weights_shape = node.operand().shape
        num_key_heads = math.prod(weights_shape[:-2])
        queries_per_head = weights_shape[-2]
        heads = AttentionHeads(
            num_key_heads, queries_per_head, queries.shape[-1], node.outputs[0].shape[-1]
        )
        scaling = _match_score_scaling(key_path, score_path, beta)
        # The default `LogitScaling()` is the identity.
        scales_values = _match_score_scaling(value_path, [], 1) != LogitScaling()
        if not scaling or scales_values:
            _raise_unsupported(
                node, "is an attention whose scores are changed in a way that is not supported"
            )
        mask = self._get_mask(key_matmul.outputs[0], score_path, softmax.operand(), heads, beta)
        attention = CausalAttention(heads, mask, *scaling, *node.op.outputs[0])

        key_nodes = self._extract_update(key_path, key_matmul.op.batch, key_matmul.op.adjoint[1])
        value_nodes = self._extract_update(value_path, node.op.batch, not node.op.adjoint[1])
        inputs = [queries, key_nodes[-1].outputs[0], value_nodes[-1].outputs[0], self._position]
        op = KVCacheAttention(attention) if self._decoder.keeps_kv_cache else attention
        fused = relabel(make_node(op, inputs, softmax), "Attention")
        return [*key_nodes, *value_nodes, replace(fused, outputs=node.outputs)]

    def _get_mask(
        self,
        scores: Value,
        score_path: Sequence[Node],
        softmax_input: Value,
        heads: AttentionHeads,
        beta: float,
    ) -> AttentionMask:
        """Return the layer's mask. Layers that mask in the same way share one object."""
        head_shape = heads[:2]
        mask_operands: list[Value | float] = []
        for node in score_path:
            for value in filter(self._is_token_independent, node.present_inputs):
                number = get_scalar(value)
                mask_operands.append(value if number is None else number)
        key = (head_shape, beta, *(type(node.op) for node in score_path), *mask_operands)
        if key not in self._masks:
            nodes = [node for node in self._program.nodes if node.outputs[0] in self._positional]
            masking = Program([*nodes, *score_path], [], [softmax_input]).prune()
            self._masks[key] = AttentionMask(
                masking, self._position, self._mask_input, scores, head_shape, beta
            )
        return self._masks[key]

    def _extract_update(
        self, cache_path: Sequence[Node], batch_shape: Sequence[int], positions_are_rows: bool
    ) -> list[Node]:
        """Return nodes that compute the current token's keys or values, flat and ordered by head.

        The path may transpose or repeat the cache on its way to the product. To find out how, this
        sends arrays of indices through the path in place of the cache.
        """
        writer = cache_path[0]
        cache, update, _ = writer.present_inputs
        position_axis = self._find_position_axis(writer)

        def trace(indices: Array) -> Array:
            """Return where the cache's `indices` end up, as (heads, positions, features)."""
            array = np.broadcast_to(indices.astype(cache.dtype), (1, *cache.shape))
            for node in cache_path[1:]:
                if not match_scaling(node):
                    source = self._get_token_input(node)
                    assert source is not None
                    program = Program([node], [], node.outputs)
                    array = evaluate_with_numpy(program, {source: array}, lanes=1)
            array = array.reshape(cache_path[-1].outputs[0].shape)
            if not positions_are_rows:
                array = array.swapaxes(-1, -2)
            matrix_shape = array.shape[-2:]
            return np.broadcast_to(array, (*batch_shape, *matrix_shape)).reshape(-1, *matrix_shape)

        positions = trace(np.indices(cache.shape, sparse=True)[position_axis])
        elements = trace(np.arange(update.size).reshape(update.shape))
        keeps_position_order = (positions == np.arange(positions.shape[1])[:, None]).all()
        is_same_at_all_positions = (elements == elements[:, :1]).all()
        if not (keeps_position_order and is_same_at_all_positions):
            _raise_unsupported(cache_path[-1], "reads a KV cache in an order that is not supported")
        flatten = make_reshape_node(update, (update.size,), writer)
        order = elements[:, 0].astype(np.int32).reshape(-1)
        if np.array_equal(order, np.arange(update.size)):
            return [flatten]
        inputs = [*flatten.outputs, constant(order)]
        return [flatten, make_node(Gather(make_site(*inputs)), inputs, writer)]

    def _find_position_axis(self, writer: Node) -> int:
        """Return the cache's position axis, and check that `writer` writes at the token's place."""
        cache, update, start = writer.present_inputs
        axes = [axis for axis, size in enumerate(update.shape) if size != cache.shape[axis]]
        if len(axes) == 1 and start in self._positional:
            positions = np.array([0, 1, self._decoder.context_length - 1])
            program = Program(self._program.nodes, [], [start]).prune()
            starts = evaluate_with_numpy(program, {self._position: positions}, len(positions))
            if np.array_equal(starts[:, axes[0]], positions):
                return axes[0]
        _raise_unsupported(writer, "does not write its cache at the token's position")


def _has_supported_layout(key_matmul: Node, softmax: Node, value_matmul: Node) -> bool:
    """Return whether the scores stay (heads, queries, keys) from one product to the other.

    Neither the queries nor the attention weights may be transposed or broadcast.
    """
    assert isinstance(key_matmul.op, BatchMatMul)
    assert isinstance(value_matmul.op, BatchMatMul)
    scores = key_matmul.outputs[0]
    weights = value_matmul.operand()
    return (
        not key_matmul.op.adjoint[0]
        and not value_matmul.op.adjoint[0]
        and key_matmul.operand().shape[:-2] == key_matmul.op.batch
        and weights.shape[:-2] == value_matmul.op.batch
        and scores.shape[-2:] == weights.shape[-2:]
        and scores.size == weights.size
        and softmax.operand().shape[-1] == weights.shape[-1]
    )
