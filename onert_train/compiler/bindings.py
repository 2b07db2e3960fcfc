"""The options of lowering: weights, shapes and modes that override the model file's contents.

Lowering turns the file's graph into a program: a list of operators with fixed shapes.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..graph.decoder import DecodeSignature
from ..graph.ops.lora import LoRAAdapter
from ..kernels.arrays import Array, Shape


class TimeUnrolling(NamedTuple):
    """How to unroll a streaming model: each sample is `steps` invocations from a fresh state."""

    steps: int
    batch: int  # The batch size in the model file.
    frame_shapes: Mapping[int, Shape]  # One time step's shape, for the inputs with a time axis.
    stacked: Collection[int]  # The outputs with a time axis. The others give their last step.
    pooled: Collection[int] = ()  # Those of the others that give their maximum over time instead.
    warm_up: int = 0  # The first steps, which that maximum leaves out.


@dataclass(frozen=True)
class Bindings:
    """What a program uses in place of the file's contents. Mappings are keyed by tensor index."""

    # Trainable weights. The program reads these arrays at every step, so it sees their updates.
    weights: Mapping[int, Array] = field(default_factory=dict)
    # Values of the inputs that decide shapes. They are compiled in as constants.
    fixed_inputs: Mapping[int, Array] = field(default_factory=dict)
    # Concrete shapes for inputs with dynamic dimensions.
    input_shapes: Mapping[int, Shape] = field(default_factory=dict)
    # Quantized tensors whose range will be recalibrated, so they are not clamped to it or rounded.
    open_ranges: Collection[int] = ()
    # Whether quantized activations are rounded (fake quantization), or only clamped.
    rounds_activations: bool = True
    float_type: np.dtype[Any] = field(default_factory=lambda: np.dtype(np.float32))
    # LoRA adapters, by the weight tensor that each adapts.
    adapters: Mapping[int, LoRAAdapter] = field(default_factory=dict)
    timing: TimeUnrolling | None = None
    # A language model's decode signature. If it is set, its single-token runs are computed side
    # by side, one for each position of a sequence.
    decoder: DecodeSignature | None = None
    # The program is only for shape inference and will not run, so large constants are not read.
    shapes_only: bool = False
