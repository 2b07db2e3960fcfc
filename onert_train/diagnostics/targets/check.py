"""Measures a model in a target runtime, and finds the operators that the runtime cannot run."""

import tempfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from ...analysis.costs import compute_costs
from ...circle import schema
from ...circle.compaction import write_excerpt
from ...errors import ModelError, SettingsError
from ...graph.ir import OMITTED, Graph, Operation
from ...graph.ops import op_label
from ...settings import TargetName
from ...state import ModelState
from ...tasks.base import TaskContext
from ...tasks.metrics.results import Evaluation
from ...transforms.export import reload_as_saved, serialize_model
from . import ethos_u
from .metrics import evaluate_in_runtime
from .runtimes import RUNTIMES
from .trial import try_files

_NPU_TARGET = "ethos-u"
_NPU_HOST = "tflite-micro"  # It runs what the NPU does not, and gives the same results.
WHOLE_MODEL = "The model"


@dataclass(frozen=True, kw_only=True)
class TargetReport:
    """What a model costs in a runtime. A figure is None if the runtime does not give it."""

    target: str  # The runtime's name.
    size: int  # Of the file, in bytes. For an NPU, of the compiled file.
    macs: int  # The multiply-accumulates of one run.
    arena: int | None = None  # In bytes.
    latency: float | None = None  # In seconds, on this machine. For an NPU, it is an estimate.
    # Each operator that the runtime cannot run, with its reason.
    unsupported: Mapping[str, str] = field(default_factory=dict, hash=False)
    not_offloaded: Sequence[str] = ()  # The types of the operators that an NPU leaves to the CPU.
    evaluation: Evaluation | None = None  # Of the data, by onert-train.
    runtime_evaluation: Evaluation | None = None  # Of the same data, in the runtime.


def check_target(context: TaskContext, target: str, has_data: bool) -> TargetReport:
    """Run the model as it would be saved in a runtime. With data, evaluate it there too."""
    if target not in get_args(TargetName):
        raise SettingsError(f"--target must be one of {', '.join(get_args(TargetName))}")
    if context.state.bundle:
        raise SettingsError("--target does not apply to a LiteRT-LM bundle")
    if any(map(ethos_u.is_on_npu, context.state.graph.operations)):
        raise ModelError(f"Vela has compiled {context.state.name}; check the file from before that")
    name = _NPU_HOST if target == _NPU_TARGET else target
    runtime = RUNTIMES[name]
    state = reload_as_saved(context.state)
    costs = compute_costs(state)
    title = ethos_u.TITLE if target == _NPU_TARGET else runtime.title
    report = TargetReport(target=title, size=costs.size, macs=costs.macs)
    if state.file.identifier == schema.CIRCLE and not runtime.reads_circle:
        return replace(
            report, unsupported={WHOLE_MODEL: "it is a circle file, which only onert reads"}
        )

    with tempfile.TemporaryDirectory() as folder:
        path = _write(Path(folder), "model", bytes(state.file.data))
        if target == _NPU_TARGET:
            report = _compile_for_npu(report, path)
        # An NPU needs no runtime on this machine, unless some work is left for the CPU.
        if target != _NPU_TARGET or report.not_offloaded or has_data:
            runtime.import_module()
            is_timed = target != _NPU_TARGET
            (trial,) = try_files(name, [path], context.settings.threads or 1, is_timed)
            if trial.error:
                unsupported = _find_unsupported(name, state, Path(folder))
                report = replace(report, unsupported=unsupported or {WHOLE_MODEL: trial.error})
            elif is_timed:
                report = replace(report, arena=trial.arena, latency=trial.latency)
        if has_data and not report.unsupported:
            ours, theirs = evaluate_in_runtime(context.with_state(state), runtime, path)
            report = replace(report, evaluation=ours, runtime_evaluation=theirs)
    return report


def measure_latencies(states: Sequence[ModelState]) -> tuple[str, list[float | None]] | None:
    """Return the usual runtime's name and each model's latency, or None if it is not installed."""
    name = "onert" if states[0].file.identifier == schema.CIRCLE else "litert"
    if not RUNTIMES[name].is_installed():
        return None
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            _write(Path(folder), str(position), b"".join(serialize_model(state)))
            for position, state in enumerate(states)
        ]
        trials = try_files(name, paths, threads=1, is_timed=True)
    return RUNTIMES[name].title, [trial.latency for trial in trials]


def _write(folder: Path, stem: str, content: bytes) -> Path:
    """Write a model with the suffix of its format, by which onert tells the formats apart."""
    is_circle = schema.read_identifier(memoryview(content)) == schema.CIRCLE
    path = folder / f"{stem}.{'circle' if is_circle else 'tflite'}"
    path.write_bytes(content)
    return path


def _compile_for_npu(report: TargetReport, path: Path) -> TargetReport:
    result = ethos_u.compile_with_vela(path)
    if result.error:
        return replace(report, unsupported={WHOLE_MODEL: result.error})
    return replace(
        report,
        size=result.size or report.size,
        arena=result.arena,
        latency=result.latency,
        not_offloaded=result.cpu_operators,
    )


def _find_unsupported(runtime: str, state: ModelState, folder: Path) -> dict[str, str]:
    """Try one operator of each kind alone, since a runtime stops at the first that it lacks."""
    graph, *others = state.file.subgraphs
    if others:
        return {}
    shapes = {i: replace(graph.tensors[i], shape=state.report.shapes[i]) for i in graph.producers}
    graph = graph.with_edits(shapes)
    by_kind: dict[Hashable, list[Operation]] = {}
    for operation in graph.operations:
        tensors = [
            graph.tensors[i] for i in (*operation.inputs, *operation.outputs) if i != OMITTED
        ]
        kind = operation.kind, operation.options.get("code"), *(t.type_name for t in tensors)
        by_kind.setdefault(kind, []).append(operation)
    paths = []
    for position, (operation, *_) in enumerate(by_kind.values()):
        content = write_excerpt(state.file, _isolate(graph, operation, state))
        paths.append(_write(folder, str(position), content))
    unsupported = {}
    for operations, trial in zip(
        by_kind.values(), try_files(runtime, paths, 1, False), strict=True
    ):
        if trial.error:
            more = f" and {len(operations) - 1} more like it" if operations[1:] else ""
            unsupported[op_label(operations[0]) + more] = trial.error
    return unsupported


def _isolate(graph: Graph, operation: Operation, state: ModelState) -> Graph:
    """Return the graph with only this operator. Shapes that it reads become constants."""
    known = state.report.static_values
    sources = [index for index in dict.fromkeys(operation.inputs) if index != OMITTED]
    graph = graph.with_edits(
        {
            i: replace(graph.tensors[i], data=known[i].astype(graph.tensors[i].dtype))
            for i in sources
            if i in known
        }
    )
    inputs = tuple(
        i for i in sources if graph.tensors[i].data is None and not graph.tensors[i].variable
    )
    return replace(graph, operations=(operation,), inputs=inputs, outputs=operation.outputs)
