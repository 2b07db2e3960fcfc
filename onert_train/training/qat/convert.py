"""`--quantize`: post-training quantization of a float model, as the start of QAT.

The float model then serves as the teacher that its quantized copy is distilled from.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ...analysis.layers import iter_layers
from ...analysis.model_info import ModelInfo
from ...compiler.observers import MIN_MAX_OBSERVER
from ...data.dataset import Dataset
from ...data.image.column import has_images
from ...data.image.feed import ImageFeed
from ...errors import DataError, DivergedError, SettingsError
from ...graph.ops import get_op_def
from ...machine import format_size
from ...messages import SILENT, Notifier
from ...random_streams import Subsample
from ...runtime.executable import Executable
from ...runtime.tensor_statistics import collect_statistics
from ...settings import SELF_TEACHER, Settings
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.bound_task import make_sampler
from ...tasks.distillation.teacher import Teacher, open_teacher
from ...tasks.inputs.binding import bind_inputs
from ...tasks.inputs.normalization import compute_pixel_range
from ...tasks.outputs.class_names import format_list
from ...tasks.selection import count_synthetic_samples
from ...transforms.entry_point import select_entry_point
from ...transforms.freezing import translate_patterns
from ...transforms.quantization.full_integer import ActivationRanges, list_float_operators
from ...transforms.quantization.io_types import convert_io, prepare_for_io_type, record_pixel_ranges
from ...transforms.quantization.post_training import (
    quantize_model,
    reload_as_float32,
    require_float_tflite,
)
from ..config import Hardware
from ..setup import TrainingSetup, prepare_run

_CALIBRATION_SAMPLES = 512
_TRIAL_SAMPLES = 4


def require_quantizable(context: TaskContext) -> None:
    """Raise an error if `--quantize` cannot work with this model and dataset."""
    require_float_tflite(context.state)
    if context.settings.quantize != "int8":
        return
    if context.model.is_language_model:
        raise SettingsError("a language model's activations stay float; give int8-weights")
    if count_synthetic_samples(context):
        raise DataError("--quantize int8 measures its ranges on samples; give --data or --input")


def prepare_quantized_run(context: TaskContext) -> tuple[TrainingSetup, Settings]:
    """Convert the model, and return the setup and settings for training it.

    Without data the model is only converted. With data the best epoch is kept, so that training
    never leaves it worse than the plain conversion.
    """
    settings, notifier = context.settings, context.notifier
    mode = settings.quantize
    assert mode is not None
    quantizes_activations = mode == "int8"
    float_model, quantized = _convert(context, _CALIBRATION_SAMPLES)
    _report_file_size(context.state, quantized, mode, notifier)
    translate = partial(translate_patterns, context.state.graph, quantized.graph)
    settings = replace(settings, train=translate(settings.train), freeze=translate(settings.freeze))
    context = replace(context, settings=settings)
    if operators := _list_float_operators(quantized, quantizes_activations):
        names = format_list(dict.fromkeys(operators))
        notifier.info(f"The quantizer leaves these in float: {names}.")

    if count_synthetic_samples(context):
        if mode != "float16":
            notifier.warn(
                "without --data, nothing measures what the rounding has lost or wins it "
                "back. A small network can lose much. The data needs no labels."
            )
        settings = replace(settings, epochs=0, teacher=None)
        return prepare_run(TaskContext(ModelInfo(quantized), context.dataset, settings)), settings
    teacher = None
    if settings.teacher != SELF_TEACHER:
        teacher = open_teacher(float_model.state, settings)
    if teacher is None or teacher.is_self:
        teacher = Teacher(float_model)
    setup = prepare_run(context.with_state(quantized), teacher)
    return replace(setup, float_source=float_model.state), replace(settings, keep_best=True)


def _convert(context: TaskContext, num_samples: int) -> tuple[ModelInfo, ModelState]:
    """Return the float model, and its conversion with ranges from this many samples."""
    settings = context.settings
    assert settings.quantize is not None
    entry_point = settings.signature, tuple(settings.state)
    state = reload_as_float32(context.state)
    io_type = None if settings.io_type == "float32" else settings.io_type
    if io_type:
        state = prepare_for_io_type(state, io_type)
    float_model = ModelInfo(select_entry_point(state, *entry_point))
    ranges: ActivationRanges = {}
    if settings.quantize == "int8":
        ranges = _calibrate(float_model, context.dataset, settings, num_samples)
    quantized = quantize_model(float_model.state, settings.quantize, ranges, settings.per_tensor)
    if io_type:
        quantized = convert_io(quantized, io_type, {})
    return float_model, select_entry_point(quantized, *entry_point)


def convert_for_trial(context: TaskContext) -> ModelState:
    """Return a quick conversion of the model, which has the costs of the real one."""
    _, quantized = _convert(context, _TRIAL_SAMPLES)
    return quantized


def convert_quantized_io(context: TaskContext) -> ModelState:
    """Return a model that is quantized already, with the inputs and outputs of `--io-type`."""
    settings = context.settings
    assert settings.io_type is not None
    state = context.state
    if has_images(context.dataset.inputs) and settings.io_type == "float32":
        state = record_pixel_ranges(state)
    state = prepare_for_io_type(state, settings.io_type)
    ranges: ActivationRanges = {}
    has_float_operators = settings.io_type != "float32" and list_float_operators(state.graph)
    if has_float_operators and not count_synthetic_samples(context):
        model = ModelInfo(select_entry_point(state, settings.signature, tuple(settings.state)))
        ranges = _calibrate(model, context.dataset, settings, _CALIBRATION_SAMPLES)
    return convert_io(state, settings.io_type, ranges)


def _calibrate(
    model: ModelInfo, dataset: Dataset, settings: Settings, num_samples: int
) -> ActivationRanges:
    """Return the minimum and maximum of each float tensor over a sample of the data."""
    graph = model.state.graph
    hardware = Hardware.from_settings(settings)
    inputs = bind_inputs(model, graph.outputs, dataset, SILENT)
    # Each window of a long recording counts as a sample.
    sampler = make_sampler(inputs.feeds, dataset).split_into_parts()
    sampler = sampler.random_subset(num_samples, settings.seed + Subsample.CALIBRATION)
    executable = Executable(graph, inputs.ports, sampler, hardware.make_limits(settings.batch_size))
    observers = {
        index: MIN_MAX_OBSERVER for index, tensor in enumerate(graph.tensors) if tensor.is_real
    }
    statistics = collect_statistics(executable, sampler.with_rows(np.sort(sampler.rows)), observers)
    ranges = {}
    for index, values in statistics.items():
        if not np.isfinite(values).all():
            raise DivergedError(f"{graph.describe(index)} is not finite for some of the samples")
        ranges[index] = float(values.min()), float(values.max())
    for field, feed in inputs.feeds.items():
        if isinstance(feed, ImageFeed) and feed.scaling:  # Each grey level gets its own integer.
            ranges[field.tensor] = compute_pixel_range(feed.scaling)
    return hardware.cluster.broadcast_object(ranges)


def _report_file_size(before: ModelState, after: ModelState, mode: str, notifier: Notifier) -> None:
    """Tell the user the quantized file's size, as a warning if the file has grown."""
    size = len(after.file.data)
    ratio = size / len(before.file.data)
    sizes = f"the file has {format_size(size)}, which is {ratio:.0%} of its size."
    if ratio > 1:
        notifier.warn(f"in {mode} {sizes}")
    else:
        notifier.info(f"In {mode} {sizes}")


def _list_float_operators(state: ModelState, quantizes_activations: bool) -> list[str]:
    """Return the names of the operators that the quantizer could not convert.

    If only weights were to be quantized, those are the layers whose weights are still float32.
    """
    graph = state.graph
    if not quantizes_activations:
        return [
            get_op_def(layer.operation).name
            for layer in iter_layers(graph)
            if graph.tensors[layer.weights].dtype == np.float32
        ]
    return [get_op_def(operation).name for operation in list_float_operators(graph)]
