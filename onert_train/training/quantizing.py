"""`--quantize`: measures the float model's ranges, converts it, and makes it the teacher."""

from dataclasses import replace

import numpy as np

from ..compiler.gauges import EXTENT
from ..data.columns import Notify, silent
from ..data.given import Data
from ..edits.conversion import Extents, as_read_in_float, converted, require_convertible
from ..edits.entering import entered
from ..edits.twins import layers_of
from ..errors import DataError, DivergedError, SettingsError
from ..graph.ops import rule_of
from ..machine import megabytes
from ..runtime.executable import Executable
from ..runtime.gauging import readings
from ..settings import ITSELF, Settings
from ..state import ModelState
from ..tasks.expecting import read_for
from ..tasks.infer import smoke_samples
from ..tasks.inputs import infer_inputs
from ..tasks.language.form import is_language_model
from ..tasks.naming import listing
from ..tasks.task import source_of
from ..tasks.teaching.teacher import Teacher, open_teacher
from .cluster import get_cluster
from .evaluation import allowance_for
from .problem import Problem, pose

_SAMPLES = 512


def require_quantizable(state: ModelState, data: Data, settings: Settings) -> None:
    require_convertible(state)
    if settings.quantize == "int8" and is_language_model(state):
        raise SettingsError("a language model's activations stay float; give int8-weights")
    if settings.quantize == "int8" and smoke_samples(state, data, settings):
        raise DataError("--quantize int8 measures its ranges on samples; give --data or --input")


def pose_quantized(
    state: ModelState, data: Data, settings: Settings, notify: Notify
) -> tuple[Problem, Settings]:
    """Without data, the model is only converted. Training never leaves it worse than that."""
    assert settings.quantize is not None
    view, size = (settings.signature, tuple(settings.state)), len(state.file.data)
    original = entered(as_read_in_float(state), *view)
    extents = _extents(original, data, settings) if settings.quantize == "int8" else {}
    small = entered(converted(original, settings.quantize, extents), *view)
    share = len(small.file.data) / size
    notify(
        f"{'Warning: in' if share > 1 else 'In'} {settings.quantize} the file has "
        f"{megabytes(len(small.file.data))}, which is {share:.0%} of its size."
    )
    if left := _left_in_float(small, settings.quantize == "int8"):
        notify(f"The quantizer leaves these in float: {listing(dict.fromkeys(left))}.")
    if smoke_samples(state, data, settings):
        if settings.quantize != "float16":
            notify(
                "Warning: without --data, nothing measures what the rounding has lost or wins it "
                "back. A small network can lose much. The data needs no labels."
            )
        settings = replace(settings, epochs=0, teacher=None)
        return pose(small, data, settings, silent), settings
    given = None if settings.teacher == ITSELF else open_teacher(original, settings)
    teacher = Teacher(original) if not given or given.is_self else given
    problem = pose(small, data, settings, notify, teacher)
    return replace(problem, origin=original), replace(settings, keep_best=True)


def _extents(state: ModelState, data: Data, settings: Settings) -> Extents:
    read_for(state, data, settings)
    graph, cluster = state.graph, get_cluster(settings.distributed)
    _, ports, _, feeds = infer_inputs(state, graph.outputs, data, silent)
    source = source_of(feeds, data).in_parts().drawn(_SAMPLES, settings.seed + 4)
    executable = Executable(graph, ports, source, allowance_for(settings, cluster))
    gauges = {index: EXTENT for index, tensor in enumerate(graph.tensors) if tensor.is_real}
    found = readings(executable, source.at(np.sort(source.rows)), gauges)
    for index in (index for index, rows in found.items() if not np.isfinite(rows).all()):
        raise DivergedError(f"{graph.describe(index)} is not finite for some of the samples")
    return cluster.agree({i: (float(rows.min()), float(rows.max())) for i, rows in found.items()})


def _left_in_float(state: ModelState, has_integer_activations: bool) -> list[str]:
    graph = state.graph
    if not has_integer_activations:
        layers = layers_of(graph)
        return [
            rule_of(own.operation).name
            for own in layers
            if graph.tensors[own.weights].dtype == "f4"
        ]
    floats = {i for i, tensor in enumerate(graph.tensors) if tensor.dtype.kind == "f"}
    return [
        rule_of(op).name
        for op in filter(graph.runs, graph.operations)
        if floats.intersection(op.inputs) and floats.intersection(op.outputs)
    ]
