"""What `dump --format table` and `check` show."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from ..edits.entering import signatures_of
from ..graph.ir import show
from ..graph.ops import label
from ..machine import megabytes
from ..training.check import TOLERANCE, Comparison
from ..training.departures import Departure
from ..training.overview import Overview
from .screen import Cell, Screen, counted, inert, percent

_MARKED, _WORTH_A_MARK, _SLIGHT = 3, 1.5, 0.03
_ROOM_FOR_NAMES = 120
_LONGEST_NAME = 28  # In a terminal. Names differ at their ends, so the ends are kept.


def _name(screen: Screen, name: str) -> str:
    is_long = screen.console.is_terminal and len(name) > _LONGEST_NAME + 3
    return "..." + name[-_LONGEST_NAME:] if is_long else name


def show_operators(screen: Screen, overview: Overview) -> None:
    graph, survey = overview.graph, overview.survey
    owned: dict[int, int] = {}
    for parameter in overview.parameters:
        for use in parameter.uses:
            owned[use.operation.index] = (
                owned.get(use.operation.index, 0) + graph.tensors[parameter.tensor].size
            )
    rows = []
    for op in filter(graph.runs, graph.operations):
        remark = f"blocks: {survey.blockers[op]}" if op in survey.blockers else ""
        if op.outputs and op.outputs[0] in overview.shared:
            owner = overview.shared[op.outputs[0]]
            remark = "shared" + (f" with %{owner}" if owner is not None else "")
        name = _name(screen, graph.tensors[op.outputs[0]].name) if op.outputs else ""
        shapes = " ".join(f"%{i} {show(survey.shapes[i])}" for i in op.outputs)
        types = " ".join(dict.fromkeys(graph.tensors[i].type_name for i in op.outputs))
        counts = (f"{n:,}" if n else "" for n in (owned.get(op.index), survey.flops.get(op)))
        rows.append((label(op), shapes, types, *counts, remark, name))
    screen.heading("Operators")
    headers = ["Operator", "Output", "Type", ">Trained", ">FLOPs", "Remark", "Name"]
    _named_table(screen, headers, rows)


def _named_table(screen: Screen, headers: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """In a narrow terminal, the names of the last column stand below the first two."""
    if screen.console.width >= _ROOM_FOR_NAMES:
        screen.table(headers, rows)
        return
    stacked = (
        (Text.assemble(inert(f"{first} {second}"), "\n  ", (inert(str(name)), "dim")), *rest)
        for first, second, *rest, name in rows
    )
    title = f"{headers[0]}, {headers[1].lower()} and name"
    screen.table([title, *headers[2:-1]], stacked, first_width=_LONGEST_NAME + len("  ..."))


def show_constants(screen: Screen, overview: Overview, only_special: bool = False) -> None:
    rows = []
    for index, decision in overview.decisions.items():
        tensor = overview.graph.tensors[index]
        if only_special and decision.trains and "," not in decision.reason:
            continue
        verdict = Text("trains", "green") if decision.trains else Text("fixed", "dim")
        name = _name(screen, tensor.name)
        rows.append(
            (f"%{index}", show(tensor.shape), tensor.type_name, verdict, decision.reason, name)
        )
    if rows:
        screen.heading("Constants that are tied, split or fixed" if only_special else "Constants")
        _named_table(screen, ["Tensor", "Shape", "Type", "Decision", "Why", "Name"], rows)


def show_summary(screen: Screen, overview: Overview) -> None:
    graph, info = overview.graph, overview.info

    def ports(indices: Sequence[int]) -> str:
        return "; ".join(
            f"{graph.describe(i)} {graph.tensors[i].dtype} {show(overview.survey.shapes[i])}"
            for i in indices
        )

    parameters = overview.parameters
    count = (
        info.trained_parameters if info else sum(graph.tensors[p.tensor].size for p in parameters)
    )
    facts = [
        ("Model", f"{overview.name}, {counted(len(graph.operations), 'operator')}"),
        ("Inputs", ports(graph.inputs)),
        ("Outputs", ports(graph.outputs)),
        ("Trains", f"{counted(count, 'parameter')} in {counted(len(parameters), 'tensor')}"),
        ("FLOPs", f"{sum(overview.survey.flops.values()):,} forward"),
    ]
    if graph.entry and graph.entries[1:]:
        names = (f"{n} (used)" if n in graph.entry.names else n for n in signatures_of(graph))
        facts.insert(1, ("Signatures", ", ".join(names)))
    if info and overview.problem:
        batch, settings = overview.problem.task.batch, info.settings
        unit = "token" if overview.problem.task.ports.decoder else "sample"
        memory = (
            f"{megabytes(info.planned_bytes)} planned at batch {settings.batch_size} with "
            f"{settings.optimizer}: {counted(info.workers, 'worker')} with "
            f"{megabytes(overview.arena_bytes)} for {counted(info.micro_batch, unit)} at a time"
        )
        saved = f"{overview.shared_bytes // batch:,} bytes saved per sample"
        facts += [("Loss", ", ".join(info.losses.values())), ("Memory", memory)]
        facts.append(("Sharing", f"{counted(len(overview.shared), 'view')}, {saved}"))
    else:
        why = (overview.obstacle or "").splitlines()[0].rstrip(":")
        facts.append(("Memory", f"not planned: {why}"))
    screen.facts(facts)


def show_departures(screen: Screen, twin: str, found: Sequence[Departure]) -> None:
    earlier = [0, *(own.results for own in found)]
    growths = [
        own.results / max(_SLIGHT, before) for own, before in zip(found, earlier, strict=False)
    ]
    worst = sorted(range(len(found)), key=growths.__getitem__, reverse=True)[:_MARKED]
    worst = [n for n in worst if growths[n] > _WORTH_A_MARK]
    rows: list[Sequence[Cell]] = [
        (
            label(own.operation),
            *map(percent, own[1:4]),
            f"{own.codes or ''}",
            Text("grows most" * (n in worst), "yellow"),
        )
        for n, own in enumerate(found)
    ]
    screen.heading(f"Errors against {twin}")
    screen.table(["Layer", ">Weights", ">Results", ">Clipped", ">Codes", ""], rows)


def circle_plus_lines(stored: Mapping[str, object]) -> list[str]:
    unset = {"version"} | {name for name, value in stored.items() if not value}
    return [
        "circle+ settings (CIRCLE_TRAINING):",
        *(f"  {name} = {stored[name]}" for name in stored if name not in unset),
    ]


def show_gradient_check(
    screen: Screen, overview: Overview, comparisons: Sequence[Comparison]
) -> None:
    screen.heading("Gradient check, against float64 central differences")
    failed = [comparison for comparison in comparisons if not comparison.error < TOLERANCE]
    screen.table(
        ["Tensors", ">Analytic", ">Numeric", ">Error"],
        [
            (
                " ".join(f"%{i}" for i in c.tensors),
                f"{c.analytic:.6g}",
                f"{c.numeric:.6g}",
                f"{c.error:.1e}",
            )
            for c in failed
        ],
    )
    worst = max(comparison.error for comparison in comparisons)
    tensors = counted(len(overview.parameters), "tensor")
    screen.line(
        f"{'Failed' if failed else 'Passed'}: {tensors} along "
        f"{counted(len(comparisons), 'random direction')}; "
        f"the largest relative error beyond rounding is {worst:.1e}, and the limit {TOLERANCE:.0e}"
        ".",
        "red" if failed else "green",
    )
