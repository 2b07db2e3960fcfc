"""Upstream's standard output, line for line, so that log parsers keep working."""

from collections.abc import Sequence

from ..state import ModelState
from ..training.results import Epoch, RunInfo
from .losses import TITLES
from .measure import Phases

_RULE = "=" * 35


def opening(state: ModelState, info: RunInfo, trainable_ops: int) -> list[str]:
    settings, loss = info.settings, next(iter(info.losses.values()))
    reduction = "sum" if settings.reduction == "sum" else "sum over batch size"
    return [
        f"{'Package' if state.package else 'Model'} Filename {state.name}",
        "== training parameter ==",
        f"- learning_rate        = {settings.learning_rate:g}",
        f"- batch_size           = {settings.batch_size}",
        f"- loss_info            = {{loss = {TITLES.get(loss, loss)}, reduction = {reduction}}}",
        f"- optimizer            = {settings.optimizer}",
        f"- num_of_trainable_ops = {trainable_ops}",
        "=" * 24,
    ]


def epoch_line(epoch: Epoch, info: RunInfo, accuracy: bool) -> str:
    """Upstream's loss is a step's, so with the reduction `sum` it grows with the batch."""
    factor = info.settings.batch_size if info.settings.reduction == "sum" else 1
    figures = {
        "loss": epoch.loss * factor,
        "categorical_accuracy": epoch.accuracy if accuracy else None,
        "val_loss": None if epoch.val_loss is None else epoch.val_loss * factor,
        "val_categorical_accuracy": epoch.val_accuracy if accuracy else None,
    }
    pieces = (f" - {name}: [0] {value:.4f}" for name, value in figures.items() if value is not None)
    return (
        f"Epoch {epoch.epoch}/{info.settings.epochs} - time: {epoch.ms_per_step:.3f}"
        f"ms/step{''.join(pieces)}"
    )


def timing(phases: Phases, epochs: Sequence[Epoch], steps: int) -> list[str]:
    lines = [f"{name:<12} takes {ms:.4f} ms" for name, ms in phases.milliseconds.items()]
    lines += [f"- Epoch {e.epoch}      takes {e.ms_per_step * steps:.4f} ms" for e in epochs]
    return [_RULE, *lines, _RULE]


def memory(phases: Phases) -> list[str]:
    lines = []
    for title in ("RSS", "HWM", "PSS") if phases.polls_memory else ():
        rows = (f"- {name:<12} takes {peaks[title]} kb" for name, peaks in phases.kilobytes.items())
        lines += [title, *rows, _RULE]
    return lines
