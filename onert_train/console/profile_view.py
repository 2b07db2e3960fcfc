"""The tables of operator times that `--profile` prints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..runtime.step_hooks import OperatorTime
from .screen import Screen

# ">" right-aligns a column.
_HEADERS = (">Forward ms", ">GFLOP/s", ">Backward ms", ">GFLOP/s", ">Share")


def show_profile(screen: Screen, profile: Sequence[OperatorTime], step_count: int) -> None:
    """Print the time per step of each operator, and then of each kind of operator."""
    if not profile or not step_count:
        return
    by_operator = {entry.label: [entry] for entry in profile}
    by_kind: defaultdict[str, list[OperatorTime]] = defaultdict(list)
    for label, entries in by_operator.items():
        kind = label.partition("_")[2] or label  # An operator's label is like "@3_Conv2D".
        by_kind[kind] += entries
    _show_table(screen, "Operator", by_operator, step_count)
    _show_table(screen, "Kind", by_kind, step_count)


def _show_table(
    screen: Screen, title: str, groups: Mapping[str, Sequence[OperatorTime]], step_count: int
) -> None:
    """Print a row with the totals of each group of operators, slowest first."""
    seconds = {
        name: sum(entry.forward_seconds + entry.backward_seconds for entry in entries)
        for name, entries in groups.items()
    }
    total_seconds = sum(seconds.values())
    rows = []
    for name in sorted(groups, key=lambda name: -seconds[name]):
        entries = groups[name]
        forward = _format_speed(
            sum(entry.forward_seconds for entry in entries),
            sum(entry.forward_flops for entry in entries),
            step_count,
        )
        backward = _format_speed(
            sum(entry.backward_seconds for entry in entries),
            sum(entry.backward_flops for entry in entries),
            step_count,
        )
        rows.append((name, *forward, *backward, f"{seconds[name] / total_seconds:.1%}"))
    screen.heading(f"Profile by {title.lower()}: ms per step, summed over the workers")
    screen.table([title, *_HEADERS], rows)


def _format_speed(seconds: float, flops: float, step_count: int) -> tuple[str, str]:
    """Return the cells for milliseconds per step and GFLOP/s. They are empty without any work."""
    if not seconds:
        return "", ""
    return f"{1000 * seconds / step_count:.3f}", f"{flops / seconds / 1e9:.1f}" if flops else ""
