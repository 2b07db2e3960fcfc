"""The extension point for computing something from a model's outputs, such as a loss.

A program is the compiled model, as a list of nodes. A `Field` names one input or target of the
dataset, and its `Feed` reads it into arrays. A row is one sample.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ..compiler.program import Program
from ..data.feed import Feed
from ..data.sampler import Field
from ..graph.value import Value

GradientSeeds = Mapping[Value, Value]
"""Where backpropagation starts: each gradient that a loss outputs, and the value it belongs to."""


class ProgramTail(Protocol):
    """Nodes that are appended to a model's program: losses, metrics or observers.

    Implement `fields` and `attach`. A tail must be hashable, because plans are cached by it.
    """

    @property
    def fields(self) -> Sequence[Field]:
        """The fields of the data that the tail reads, such as the targets."""

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, GradientSeeds]:
        """Return the extended program and its gradient seeds. `feeds` has one feed per field.

        The new program takes the model's inputs, then one input per field, then any row weights:
        inputs with one number per row, which the caller passes to `Executable.run`.
        """
