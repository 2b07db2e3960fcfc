"""Collects statistics of a model's intermediate tensors on a dataset, as calibration needs them.

An observer reduces a tensor to a few numbers, such as its minimum and maximum. A tail is a set of
nodes that is appended to the compiled model, and a `Sampler` holds the samples.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..compiler.observers import TensorObserver, add_observers
from ..compiler.program import Program
from ..data.feed import Feed
from ..data.sampler import Sampler
from ..kernels.arrays import Array
from .executable import Executable
from .tail import GradientSeeds


class _ObserverTail:
    """A `ProgramTail` that outputs the observers' statistics in place of the model's outputs.

    A tensor in an unrolled loop or in time steps has several values, and each gets an output.
    """

    fields = ()  # It reads no targets.

    def __init__(self, observers: Mapping[int, TensorObserver], model_batch_size: int) -> None:
        self._observers = observers
        self._model_batch_size = model_batch_size
        self.output_tensors: list[int] = []  # The tensor index of each output, set by `attach`.

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        """Return the program with the observers, and no gradient seeds: it only runs forward."""
        self.output_tensors = []
        observed = []
        for value in (*program.inputs, *(v for node in program.nodes for v in node.outputs)):
            if value.varies and value.tensor is not None and value.tensor in self._observers:
                self.output_tensors.append(value.tensor)
                observed.append((value, self._observers[value.tensor]))
        return add_observers(program, 0, observed, self._model_batch_size).prune(), {}


def collect_statistics(
    executable: Executable, sampler: Sampler, observers: Mapping[int, TensorObserver]
) -> dict[int, Array]:
    """Run all samples, and return each observer's statistics by tensor index.

    A tensor has one row for each sample and each time that it is computed. A tensor that is never
    computed is missing from the result.
    """
    statistics: dict[int, list[Array]] = {}
    for tensor, result in iterate_statistics(executable, sampler, observers):
        statistics.setdefault(tensor, []).append(result)
    return {tensor: np.concatenate(batches) for tensor, batches in statistics.items()}


def iterate_statistics(
    executable: Executable, sampler: Sampler, observers: Mapping[int, TensorObserver]
) -> Iterator[tuple[int, Array]]:
    """Yield a tensor's index and its statistics for one batch, for all tensors and batches."""
    tail = _ObserverTail(observers, executable.model_batch_size)
    with executable.limit_threads():
        for batch_index in executable.iterate_batches(sampler, sampler.rows):
            results = executable.run(sampler, batch_index, tail)
            yield from zip(tail.output_tensors, results, strict=True)
