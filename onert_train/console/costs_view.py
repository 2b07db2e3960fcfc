"""The tables of what a model costs on a device.

A table header that starts with ">" right-aligns its column.
"""

from collections import Counter
from collections.abc import Sequence

from ..diagnostics.targets.check import TargetReport
from ..machine import format_size
from ..training.results import History
from .results_view import show_comparison
from .screen import Screen

_MACS = "Multiply-accumulates"


def show_cost_change(
    screen: Screen, history: History, latencies: tuple[str, Sequence[float | None]] | None
) -> None:
    """Print the costs of the source model and the trained one. `latencies` name their runtime."""
    before, after = history.costs_before, history.costs_after
    assert before and after
    rows = [
        ("File size", format_size(before.size), format_size(after.size)),
        (_MACS, f"{before.macs:,}", f"{after.macs:,}"),
        ("Arena in tflite-micro, estimated", format_size(before.arena), format_size(after.arena)),
    ]
    if latencies:
        runtime, (old, new) = latencies
        rows.append(
            (f"Latency in {runtime}, one thread", _format_latency(old), _format_latency(new))
        )
    screen.line()
    screen.table(["Cost", ">Before", ">After"], rows)
    screen.line()
    if history.unpruned and history.after:
        title = f"On {history.after.samples:,} samples"
        show_comparison(screen, title, {"Unpruned": history.unpruned, "Written": history.after})
        screen.line()


def show_target_report(screen: Screen, report: TargetReport) -> None:
    """Print what `check --target` has found."""
    rows = [
        ("Target", report.target),
        ("File size", format_size(report.size)),
        (_MACS, f"{report.macs:,}"),
    ]
    if report.arena is not None:
        rows.append(("Arena", f"{format_size(report.arena)} ({report.arena:,} bytes)"))
    if report.latency is not None:
        rows.append(("Latency", _format_latency(report.latency)))
    screen.key_values(rows)
    if report.not_offloaded:
        screen.heading("Operators that stay on the CPU")
        counts = Counter(report.not_offloaded)
        screen.table(["Operator", ">Count"], [(name, str(n)) for name, n in counts.items()])
        screen.line("The NPU takes only integers, as --quantize int8 --io-type int8 makes them.")
    if report.unsupported:
        screen.heading("What cannot run")
        screen.lines(f"{name}: {reason}" for name, reason in report.unsupported.items())
    elif not report.not_offloaded:
        screen.line(f"All operators run on {report.target}.", "green")
    if report.evaluation and report.runtime_evaluation:
        screen.line()
        columns = {"onert-train": report.evaluation, "In the runtime": report.runtime_evaluation}
        show_comparison(screen, f"On {report.evaluation.samples:,} samples", columns)


def _format_latency(seconds: float | None) -> str:
    if seconds is None:
        return "does not run"
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"
