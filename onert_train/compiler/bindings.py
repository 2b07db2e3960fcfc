"""What a program computes with, where that is not simply the file's contents."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..graph.decoder import Decoder
from ..graph.ops.adapters import Adapter
from ..kernels.arrays import Array, Shape


class Timing(NamedTuple):
    """Each sample takes several runs of the file, from one fresh state."""

    steps: int
    batch: int
    frames: Mapping[int, Shape]  # One step's shape, for the inputs that have a time axis.
    stacked: Collection[int]  # The outputs that have one. Of the others, the last step counts.


@dataclass(frozen=True)
class Bindings:
    weights: Mapping[int, Array] = field(default_factory=dict)  # Trained; read at every step.
    fixed_inputs: Mapping[int, Array] = field(default_factory=dict)  # Inputs that decide shapes.
    input_shapes: Mapping[int, Shape] = field(default_factory=dict)  # Where sizes are left open.
    open_ranges: Collection[int] = ()  # Quantized tensors whose range will be measured again.
    rounds: bool = True
    float_type: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))
    adapters: Mapping[int, Adapter] = field(default_factory=dict)
    timing: Timing | None = None
    decoder: Decoder | None = None  # With one, lanes are the positions of sequences.
    shapes_only: bool = False  # It will not run, so large constants are not read.
