"""`--quantize`: post-training quantization of a float model, as the start of QAT.

The float model then serves as the teacher that its quantized copy is distilled from.
"""

from dataclasses import replace

import numpy as np

from ...analysis.layers import iter_layers
from ...analysis.model_info import ModelInfo
from ...compiler.observers import MIN_MAX_OBSERVER
from ...data.dataset import Dataset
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
from ...tasks.outputs.class_names import format_list
from ...tasks.selection import count_synthetic_samples
from ...transforms.entry_point import select_entry_point
from ...transforms.quantization.post_training import (
    ActivationRanges,
    quantize_model,
    reload_as_float32,
    require_float_tflite,
)
from ..config import Hardware
from ..setup import TrainingSetup, prepare_run

_CALIBRATION_SAMPLES = 512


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
    entry_point = settings.signature, tuple(settings.state)
    quantizes_activations = mode == "int8"
    float_model = ModelInfo(select_entry_point(reload_as_float32(context.state), *entry_point))
    ranges = _calibrate(float_model, context.dataset, settings) if quantizes_activations else {}
    quantized = select_entry_point(quantize_model(float_model.state, mode, ranges), *entry_point)

    _report_file_size(context.state, quantized, mode, notifier)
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


def _calibrate(model: ModelInfo, dataset: Dataset, settings: Settings) -> ActivationRanges:
    """Return the minimum and maximum of each float tensor over a sample of the data."""
    graph = model.state.graph
    hardware = Hardware.from_settings(settings)
    inputs = bind_inputs(model, graph.outputs, dataset, SILENT)
    # Each window of a long recording counts as a sample.
    sampler = make_sampler(inputs.feeds, dataset).split_into_parts()
    sampler = sampler.random_subset(_CALIBRATION_SAMPLES, settings.seed + Subsample.CALIBRATION)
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
    floats = {index for index, tensor in enumerate(graph.tensors) if tensor.dtype.kind == "f"}
    return [
        get_op_def(operation).name
        for operation in filter(graph.entry_contains, graph.operations)
        if floats.intersection(operation.inputs) and floats.intersection(operation.outputs)
    ]
