"""Measures what layers are given, so that their adapters can be merged into very few bits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.passes.adapters import adapter_of
from ..compiler.program import Node, Program, outputs_of
from ..data.source import Feed, Source
from ..graph.ops.adapters import Factors
from ..graph.ops.base import Call, Op, Spec
from ..graph.ops.linear import FullyConnected, TimesMatrix
from ..graph.value import Value
from ..kernels.arrays import Array
from ..runtime.executable import Executable, Seeds

_DIRECTIONS, _DAMPING = 8, 0.01
_VECTORS, _FEWEST_SAMPLES, _LARGEST = 2048, 8, 3e4


class _Moments:
    """Of a layer's inputs: their squares, and their second moments times a few probes.

    The adapter's own directions are among those, so the sketch is exact for all that it reads.
    """

    def __init__(self, down: Array, rng: np.random.Generator) -> None:
        drawn = rng.standard_normal((_DIRECTIONS, down.shape[1]), np.float32)
        self._probes = np.vstack([down / np.linalg.norm(down, axis=1, keepdims=True), drawn]).T
        self._products, self._squares = np.zeros_like(self._probes), np.zeros(down.shape[1])
        self.count = 0

    def add(self, inputs: Array) -> None:
        x = inputs.reshape(-1, len(self._probes))
        self._products += x.T @ (x @ self._probes)
        self._squares += np.einsum("ij,ij->j", x, x)
        self.count += len(x)

    def sketch(self) -> Array | None:
        """Nyström's approximation, and what that leaves of the squares."""
        if not 0 < self._squares.sum() < np.inf:
            return None
        products = self._products.astype(np.float64)
        sizes, axes = np.linalg.eigh(self._probes.T @ products)
        kept = sizes > 1e-6 * sizes[-1]
        directions = products @ (axes[:, kept] / np.sqrt(sizes[kept]))
        rest = np.maximum(self._squares - np.square(directions).sum(1), 0)
        sketch: Array = np.vstack([np.sqrt(rest + _DAMPING * self._squares.mean()), directions.T])
        sketch *= _LARGEST / np.abs(sketch).max()
        return sketch.astype(np.float16)


class _Watch(Op):
    def __init__(self, moments: _Moments, batch: int) -> None:
        self.moments, self.outputs = moments, [Spec((batch,), np.dtype(np.float32))]

    def forward(self, c: Call) -> None:
        self.moments.add(c.x)
        c.y.fill(0)


class _Watching:
    """A tail that leaves of a program only what leads to the watched layers."""

    fields = ()

    def __init__(self, moments: Mapping[int, _Moments], batch: int) -> None:
        self._moments, self._batch = moments, batch

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        nodes, outputs, producers = list[Node](), list[Value](), program.producers()
        for node in program.nodes:
            is_layer = isinstance(node.op, FullyConnected) and not isinstance(node.op, TimesMatrix)
            adapter = adapter_of(node.operand(1), producers.get) if is_layer else None
            if moments := adapter and self._moments.get(adapter.outputs[0].tensor or 0):
                op, read = _Watch(moments, self._batch), [node.operand()]
                nodes.append(Node(op, read, outputs_of(op, read), "sketch", has_gradient=False))
                outputs += nodes[-1].outputs
            nodes.append(node)
        return replace(program, nodes=nodes, outputs=outputs).pruned(), {}


def sketches(
    executable: Executable, source: Source, factors: Mapping[int, Factors]
) -> dict[int, Array | None]:
    """One sample runs at a time, so that the sums have one order."""
    moments = {i: _Moments(own.down, np.random.default_rng(i)) for i, own in factors.items()}
    tail = _Watching(moments, executable.batch)
    with executable.limited():
        for done, row in enumerate(source.drawn(len(source), 0).rows.reshape(-1, 1), start=1):
            executable.run(source, source.pick(row), tail)
            if done >= _FEWEST_SAMPLES and max(own.count for own in moments.values()) >= _VECTORS:
                break
        return {index: own.sketch() for index, own in moments.items()}
