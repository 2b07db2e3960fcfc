"""Derives a decoder's attention mask by running the masking operators of the model file.

This finds causal, sliding-window and other masks without knowing the architecture.

A lane is an index on axis 0 of each array: one run of the model, here for one token position.
"""

from collections.abc import Mapping

import numpy as np

from ..errors import ModelError
from ..graph.ops.base import Call
from ..graph.value import Value
from ..kernels.arrays import Array, Shape, blocks
from ..kernels.backend import NUMPY
from .program import Program

_MASK_INPUT_FILL = -1e30  # Runtimes put a number like this at a float mask's hidden positions.
_MAX_HIDDEN_SCORE = -5e3  # Model files add -10,000 to the scores outside a sliding window.
_MAX_BLOCK_ELEMENTS = 1 << 19  # The scores that are evaluated at a time.


def evaluate_with_numpy(program: Program, inputs: Mapping[Value, Array], lanes: int) -> Array:
    """Interpret a small program with NumPy, without a schedule, and return its first output."""
    arrays = {
        value: array.astype(value.dtype).reshape(-1, *value.shape)
        for value, array in inputs.items()
    }
    for node in program.nodes:
        operands = [arrays.get(value, value.data) if value else None for value in node.inputs]
        results = [np.empty(value.array_shape(lanes), value.dtype) for value in node.outputs]
        with np.errstate(all="ignore"):
            node.op.forward(Call(NUMPY, operands, results))
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays[program.outputs[0]]


class AttentionMask:
    """The additive mask of an attention layer, computed on demand for ranges of positions.

    `masking` is the program from the raw `scores` to the softmax's input, so with scores of zero
    it outputs the mask alone. It may read the model's inputs `position` and `mask_input`.
    `head_shape` is (key heads, queries per key head), and `beta` is the softmax's factor.
    """

    def __init__(
        self,
        masking: Program,
        position: Value,
        mask_input: Value | None,
        scores: Value,
        head_shape: Shape,
        beta: float,
    ) -> None:
        self._masking = masking
        self._position = position
        self._mask_input = mask_input
        self._scores = scores
        self._head_shape = head_shape
        self._beta = beta
        # The first cached position and the rows from there: one tuple, since threads share it.
        self._cache = (0, self._compute_rows(0, 2))

    def __call__(self, start: int, stop: int) -> Array:
        """Return the mask of the query positions `start:stop`, with -inf at the hidden keys.

        Its shape is (key heads, queries per key head, stop - start, stop). The first two axes have
        length 1 if all heads have the same mask.
        """
        cache_start, rows = self._cache
        if start < cache_start or stop > cache_start + rows.shape[2]:
            # Generation asks for a few late positions and never goes back, so earlier rows are
            # dropped. Training starts each sequence at position 0, so it keeps them.
            is_generating = stop - start <= start // 4
            cache_start = start if is_generating else 0
            rows = self._compute_rows(cache_start, stop)
            self._cache = (cache_start, rows)
        return rows[:, :, start - cache_start : stop - cache_start, :stop]

    def _compute_rows(self, start: int, stop: int) -> Array:
        """Compute the mask of the positions `start:stop`, in blocks that bound the memory."""
        parts = [
            self._compute_block(np.arange(start + block.start, start + block.stop), stop)
            for block in blocks(stop - start, max(1, _MAX_BLOCK_ELEMENTS // self._scores.size))
        ]
        head_shape = max(part.shape[:2] for part in parts)
        parts = [np.broadcast_to(part, (*head_shape, *part.shape[2:])) for part in parts]
        return np.concatenate(parts, axis=2)

    def _compute_block(self, positions: Array, num_keys: int) -> Array:
        """Run the masking with one lane per position, and check that the result is causal."""
        inputs = {
            self._position: positions,
            self._scores: np.zeros(self._scores.array_shape(len(positions))),
        }
        if mask := self._mask_input:
            is_visible = np.arange(mask.size) % mask.shape[-1] <= positions[:, None]
            is_boolean = mask.dtype.kind == "b"
            inputs[mask] = is_visible if is_boolean else np.where(is_visible, 0, _MASK_INPUT_FILL)
        rows = evaluate_with_numpy(self._masking, inputs, len(positions))
        rows = rows.reshape(len(positions), *self._head_shape, -1).transpose(1, 2, 0, 3)
        rows = np.where(rows > _MAX_HIDDEN_SCORE, rows * self._beta, -np.inf).astype(rows.dtype)
        is_future = np.arange(rows.shape[3]) > positions[:, None]
        if (rows[..., is_future] > -np.inf).any():
            raise ModelError("its mask does not hide the positions that follow a token")
        if (rows == rows[:1, :1]).all():
            rows = rows[:1, :1]
        return rows[..., :num_keys].copy()
