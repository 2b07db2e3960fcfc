"""Measures the inputs of LoRA layers, for GPTQ-style rounding when their adapters are merged.

GPTQ needs the second-moment matrix `X.T @ X` of a layer's inputs, whose size is the square of the
layer's width. This module computes a sketch of it in one pass: a low-rank Nystrom approximation
plus a diagonal. `transforms.quantization.error_compensation` does the rounding.

Frantar et al. 2022, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers". Tropp et al. 2017, "Fixed-Rank Approximation of a Positive-Semidefinite Matrix from
Streaming Data".
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.passes.adapters import find_adapter_node
from ..compiler.program import Node, Program, make_outputs
from ..data.feed import Feed
from ..data.sampler import Sampler
from ..graph.ops.base import Call, Op, TensorSpec
from ..graph.ops.linear import FullyConnected, MatMulWeights
from ..graph.ops.lora import LoRAFactors
from ..graph.value import Value
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..runtime.tail import GradientSeeds

_RANDOM_PROBES = 8
_DAMPING = 0.01  # This share of the diagonal's mean is added to it, as in GPTQ.
_MIN_RELATIVE_EIGENVALUE = 1e-6
_MAX_SKETCH_VALUE = 3e4  # A sketch's scale does not matter, so it is set to suit float16.
# Measuring ends once it has run this many samples, and a layer has seen this many input vectors.
_MIN_SAMPLES = 8
_MIN_VECTORS = 2048


class _SecondMoments:
    """Accumulates the diagonal of `X.T @ X`, and that matrix's product with a few probe vectors.

    The probes are the rows of the adapter's `down` factor and some random vectors. So the sketch is
    exact in the directions that the adapter reads.
    """

    def __init__(self, down: Array, rng: np.random.Generator) -> None:
        width = down.shape[1]
        adapter_probes = down / np.linalg.norm(down, axis=1, keepdims=True)
        random_probes = rng.standard_normal((_RANDOM_PROBES, width), np.float32)
        self._probes = np.vstack([adapter_probes, random_probes]).T
        self._products = np.zeros_like(self._probes)
        self._diagonal = np.zeros(width)
        self.vector_count = 0

    def add(self, inputs: Array) -> None:
        x = inputs.reshape(-1, len(self._probes))
        self._products += x.T @ (x @ self._probes)
        self._diagonal += np.einsum("ij,ij->j", x, x)
        self.vector_count += len(x)

    def compute_sketch(self) -> Array | None:
        """Return `LoRAFactors.input_statistics`, or None if the inputs were zero or not finite.

        Row 0 is the square root of the diagonal that the low-rank term leaves unexplained. The
        other rows are the factor of the Nystrom approximation.
        """
        if not 0 < self._diagonal.sum() < np.inf:
            return None
        products = self._products.astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(self._probes.T @ products)
        is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max()
        factor = products @ (eigenvectors[:, is_significant] / np.sqrt(eigenvalues[is_significant]))
        residual = np.maximum(self._diagonal - np.square(factor).sum(1), 0)
        sketch: Array = np.vstack([np.sqrt(residual + _DAMPING * self._diagonal.mean()), factor.T])
        sketch *= _MAX_SKETCH_VALUE / np.abs(sketch).max()
        return sketch.astype(np.float16)


class _RecordInputs(Op):
    """Adds its input to the moments. Its output of zeros only keeps it from being pruned."""

    def __init__(self, moments: _SecondMoments, batch_size: int) -> None:
        self.moments = moments
        self.outputs = [TensorSpec((batch_size,), np.dtype(np.float32))]

    def forward(self, c: Call) -> None:
        self.moments.add(c.x)
        c.y.fill(0)


class _RecordingTail:
    """Edits the compiled model so that it records the layers' inputs, and stops there.

    It is a *tail* (`ProgramTail`): the part that a run attaches to the model, normally the loss.
    """

    fields = ()  # It reads no targets.

    def __init__(self, moments: Mapping[int, _SecondMoments], batch_size: int) -> None:
        self._moments = moments  # By the index in the graph of the layer's weight tensor.
        self._batch_size = batch_size

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        """Return the program with a recorder before each measured layer, and no gradient seeds."""
        nodes: list[Node] = []
        outputs: list[Value] = []
        producers = program.producers()
        for node in program.nodes:
            if moments := self._find_moments(node, producers):
                op = _RecordInputs(moments, self._batch_size)
                inputs = [node.operand()]
                recorder = Node(op, inputs, make_outputs(op, inputs), "sketch", has_gradient=False)
                nodes.append(recorder)
                outputs += recorder.outputs
            nodes.append(node)
        return replace(program, nodes=nodes, outputs=outputs).prune(), {}

    def _find_moments(self, node: Node, producers: Mapping[Value, Node]) -> _SecondMoments | None:
        """Return the node's accumulator, if it is a fully connected layer that is measured."""
        # The weights of `MatMulWeights` are (inputs, outputs), so the rows of its `down` factor,
        # which serve as probes, span the layer's outputs instead of its inputs.
        if not isinstance(node.op, FullyConnected) or isinstance(node.op, MatMulWeights):
            return None
        adapter = find_adapter_node(node.operand(1), producers.get)
        # `tensor` is the index of the adapted weights. `or 0` only rules out None for mypy.
        return self._moments.get(adapter.outputs[0].tensor or 0) if adapter else None


def measure_input_statistics(
    executable: Executable, sampler: Sampler, factors: Mapping[int, LoRAFactors]
) -> dict[int, Array | None]:
    """Return a sketch of the inputs of each layer. Keys are the indices of weight tensors."""
    moments = {
        index: _SecondMoments(lora.down, np.random.default_rng(index))
        for index, lora in factors.items()
    }
    tail = _RecordingTail(moments, executable.model_batch_size)
    shuffled_rows = sampler.random_subset(len(sampler), 0).rows  # All rows, with seed 0.
    with executable.limit_threads():
        # One sample runs at a time, so that the sums do not depend on the threads' timing.
        for sample_count, row in enumerate(shuffled_rows.reshape(-1, 1), start=1):
            executable.run(sampler, sampler.make_batch(row), tail)
            vector_count = max(layer.vector_count for layer in moments.values())
            if sample_count >= _MIN_SAMPLES and vector_count >= _MIN_VECTORS:
                break
        return {index: layer.compute_sketch() for index, layer in moments.items()}
