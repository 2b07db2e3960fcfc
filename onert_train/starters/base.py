"""`Starter`, the description of one starter model, and what its build function gets and returns."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..builder import GraphBuilder
from ..circle.dataset_metadata import Preprocessing
from ..kernels.arrays import Shape

WEIGHTS_FILE = "model.safetensors"


class Network(NamedTuple):
    """The first input and the output of a network that has been added to a builder."""

    input: int
    output: int
    preprocessing: Preprocessing = Preprocessing()  # For the file to store.


class Starter(NamedTuple):
    """A model that `new` can write."""

    purpose: str
    # Takes the builder, the input size, and the downloaded files by name.
    build: Callable[[GraphBuilder, Shape, Mapping[str, Path]], Network]
    input_size: Shape  # The default.
    input_unit: str  # What the numbers of `input_size` count.
    min_input_size: Shape
    max_input_size: Shape
    megabytes: float  # The size of the file.
    repository: str | None = None  # On the Hugging Face Hub. None for an untrained model.
    files: Sequence[str] = ()
    licence: str = "Apache-2.0"
