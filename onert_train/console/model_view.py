"""The tables about a model that `dump --format table` and `check` print.

`%3` is the tensor with index 3. A table header that starts with ">" right-aligns its column.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from rich.text import Text

from ..analysis.signatures import list_signatures
from ..diagnostics.gradient_check import TOLERANCE, SlopeComparison
from ..diagnostics.layer_errors import LayerError
from ..diagnostics.summary import ModelSummary
from ..graph.ir import Operation, format_shape
from ..graph.ops import op_label
from ..machine import format_size
from .formatting import format_count, format_percent
from .screen import Cell, Screen, escape_controls

_MIN_WIDTH_FOR_NAME_COLUMN = 120
_MAX_NAME_LENGTH = 28  # In a terminal, not counting the ellipsis.
_ELLIPSIS = "..."

# `show_layer_errors` marks the layers whose output error is largest relative to the layer before.
_MAX_MARKED_LAYERS = 3
_MIN_MARKED_GROWTH = 1.5
_NEGLIGIBLE_ERROR = 0.03  # Growth is measured from at least this, so that tiny errors go unmarked.


def show_summary(screen: Screen, summary: ModelSummary) -> None:
    """Print the model's inputs, outputs and size, and the loss and memory of the planned run."""
    graph = summary.graph
    if summary.info:
        parameter_count = summary.info.trained_parameters
    else:
        parameter_count = sum(
            graph.tensors[parameter.tensor].size for parameter in summary.parameters
        )
    tensors = format_count(len(summary.parameters), "tensor")
    rows = [("Model", f"{summary.name}, {format_count(len(graph.operations), 'operator')}")]
    if graph.entry and len(graph.entries) > 1:
        names = [
            f"{name} (used)" if name in graph.entry.names else name
            for name in list_signatures(graph)
        ]
        rows.append(("Signatures", ", ".join(names)))
    rows += [
        ("Inputs", _describe_tensors(summary, graph.inputs)),
        ("Outputs", _describe_tensors(summary, graph.outputs)),
        ("Trains", f"{format_count(parameter_count, 'parameter')} in {tensors}"),
        ("FLOPs", f"{sum(summary.report.flops.values()):,} forward"),
    ]
    screen.key_values(rows + _describe_planned_run(summary))


def _describe_tensors(summary: ModelSummary, indices: Sequence[int]) -> str:
    graph = summary.graph
    shapes = summary.report.shapes
    return "; ".join(
        f"{graph.describe(index)} {graph.tensors[index].dtype} {format_shape(shapes[index])}"
        for index in indices
    )


def _describe_planned_run(summary: ModelSummary) -> list[tuple[str, str]]:
    """Return the summary's rows for the loss and the memory, or the reason why there is no plan."""
    info = summary.info
    if not (info and summary.setup):
        reason = (summary.plan_error or "").splitlines()[0].rstrip(":")
        return [("Memory", f"not planned: {reason}")]
    ports = summary.setup.task.ports
    micro_batch = format_count(info.micro_batch, "token" if ports.decoder else "sample")
    memory = (
        f"{format_size(info.planned_bytes)} planned at batch {info.settings.batch_size} with "
        f"{info.settings.optimizer}: {format_count(info.workers, 'worker')} with "
        f"{format_size(summary.arena_bytes)} for {micro_batch} at a time"
    )
    saved = f"{summary.shared_bytes // ports.batch_size:,} bytes saved per sample"
    return [
        ("Loss", ", ".join(info.losses.values())),
        ("Memory", memory),
        ("Sharing", f"{format_count(len(summary.view_owners), 'view')}, {saved}"),
    ]


def show_operators(screen: Screen, summary: ModelSummary) -> None:
    """Print a row for each operator: its outputs, trained parameters and FLOPs."""
    graph = summary.graph
    report = summary.report
    trained_by_operator: Counter[int] = Counter()
    for parameter in summary.parameters:
        for use in parameter.uses:
            trained_by_operator[use.operation.index] += graph.tensors[parameter.tensor].size
    rows = []
    for op in filter(graph.entry_contains, graph.operations):
        shapes = " ".join(f"%{index} {format_shape(report.shapes[index])}" for index in op.outputs)
        types = " ".join(dict.fromkeys(graph.tensors[index].type_name for index in op.outputs))
        trained = _format_nonzero(trained_by_operator[op.index])
        flops = _format_nonzero(report.flops.get(op, 0))
        name = _shorten_name(screen, graph.tensors[op.outputs[0]].name) if op.outputs else ""
        rows.append((op_label(op), shapes, types, trained, flops, _make_remark(summary, op), name))
    screen.heading("Operators")
    headers = ["Operator", "Output", "Type", ">Trained", ">FLOPs", "Remark", "Name"]
    _show_table_with_names(screen, headers, rows)


def _format_nonzero(count: int) -> str:
    return f"{count:,}" if count else ""


def _make_remark(summary: ModelSummary, op: Operation) -> str:
    """Return a note if the operator's output shares another tensor's memory, or it cannot run."""
    if op.outputs and op.outputs[0] in summary.view_owners:
        owner = summary.view_owners[op.outputs[0]]
        return "shared" if owner is None else f"shared with %{owner}"
    if op in summary.report.unsupported:
        return f"blocks: {summary.report.unsupported[op]}"
    return ""


def show_constants(screen: Screen, summary: ModelSummary, only_special: bool = False) -> None:
    """Print whether each constant trains, and why. `only_special` omits the ordinary weights."""
    rows = []
    for index, decision in summary.decisions.items():
        # The reason of a tied or split weight has a second clause that says so.
        is_ordinary = decision.trains and "," not in decision.reason
        if only_special and is_ordinary:
            continue
        tensor = summary.graph.tensors[index]
        shape = format_shape(tensor.shape)
        verdict = Text("trains", "green") if decision.trains else Text("fixed", "dim")
        name = _shorten_name(screen, tensor.name)
        rows.append((f"%{index}", shape, tensor.type_name, verdict, decision.reason, name))
    if rows:
        screen.heading("Constants that are tied, split or fixed" if only_special else "Constants")
        _show_table_with_names(screen, ["Tensor", "Shape", "Type", "Decision", "Why", "Name"], rows)


def _shorten_name(screen: Screen, name: str) -> str:
    """Cut a long tensor name in a terminal. The end is kept, since that is where names differ."""
    if screen.console.is_terminal and len(name) > _MAX_NAME_LENGTH + len(_ELLIPSIS):
        return _ELLIPSIS + name[-_MAX_NAME_LENGTH:]
    return name


def _show_table_with_names(
    screen: Screen, headers: Sequence[str], rows: Sequence[Sequence[Cell]]
) -> None:
    """Print a table whose last column has tensor names.

    In a narrow terminal, the first two columns are joined and the name goes on a line below them.
    """
    if screen.console.width >= _MIN_WIDTH_FOR_NAME_COLUMN:
        screen.table(headers, rows)
        return
    indent = "  "
    stacked_rows = []
    for first, second, *others, name in rows:
        stacked = Text(f"{escape_controls(f'{first} {second}')}\n{indent}")
        stacked.append(escape_controls(str(name)), "dim")
        stacked_rows.append((stacked, *others))
    title = f"{headers[0]}, {headers[1].lower()} and name"
    width = len(indent) + len(_ELLIPSIS) + _MAX_NAME_LENGTH
    screen.table([title, *headers[2:-1]], stacked_rows, first_width=width)


def show_layer_errors(screen: Screen, float_model_name: str, layers: Sequence[LayerError]) -> None:
    """Print each layer's quantization error, and mark the layers where it grows most."""
    marked = _find_largest_growth(layers)
    rows: list[Sequence[Cell]] = [
        (
            op_label(layer.operation),
            format_percent(layer.weight_error),
            format_percent(layer.output_error),
            format_percent(layer.clipped_share),
            str(layer.levels_used or ""),
            Text("grows most", "yellow") if position in marked else "",
        )
        for position, layer in enumerate(layers)
    ]
    screen.heading(f"Errors against {float_model_name}")
    screen.table(["Layer", ">Weights", ">Outputs", ">Clipped", ">Levels", ""], rows)


def _find_largest_growth(layers: Sequence[LayerError]) -> list[int]:
    """Return the positions of the few layers that multiply the output error most."""
    growth = []
    previous_error = 0.0
    for layer in layers:
        growth.append(layer.output_error / max(_NEGLIGIBLE_ERROR, previous_error))
        previous_error = layer.output_error
    ranked = sorted(range(len(layers)), key=lambda position: growth[position], reverse=True)
    return [
        position
        for position in ranked[:_MAX_MARKED_LAYERS]
        if growth[position] > _MIN_MARKED_GROWTH
    ]


def show_circle_plus_settings(screen: Screen, stored: Mapping[str, object]) -> None:
    """Print the training settings that a circle file may store (circle+), except unset ones."""
    lines = [f"  {name} = {value}" for name, value in stored.items() if value and name != "version"]
    screen.lines(["circle+ settings (CIRCLE_TRAINING):", *lines])


def show_gradient_check(
    screen: Screen, summary: ModelSummary, comparisons: Sequence[SlopeComparison]
) -> None:
    """Print the gradient comparisons that failed, and a line with the verdict."""
    screen.heading("Gradient check, against float64 central differences")
    # Written with `not`, so that an error of NaN fails too.
    failures = [comparison for comparison in comparisons if not comparison.error < TOLERANCE]
    rows = [
        (
            " ".join(f"%{index}" for index in failure.tensors),
            f"{failure.analytic:.6g}",
            f"{failure.numeric:.6g}",
            f"{failure.error:.1e}",
        )
        for failure in failures
    ]
    screen.table(["Tensors", ">Analytic", ">Numeric", ">Error"], rows)
    largest_error = max(comparison.error for comparison in comparisons)
    tensors = format_count(len(summary.parameters), "tensor")
    directions = format_count(len(comparisons), "random direction")
    screen.line(
        f"{'Failed' if failures else 'Passed'}: {tensors} along {directions}; the largest relative "
        f"error beyond rounding is {largest_error:.1e}, and the limit {TOLERANCE:.0e}.",
        "red" if failures else "green",
    )
