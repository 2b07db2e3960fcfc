"""Formatting of upstream's standard output, line for line, so that log parsers keep working.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

from collections.abc import Sequence

from ..settings import DEFAULT_BATCH_SIZE
from ..state import ModelState
from ..training.results import Epoch, RunInfo
from .losses import LOSS_TITLES
from .phase_profiler import PhaseProfiler

_SEPARATOR = "=" * 35


def format_header(state: ModelState, info: RunInfo, num_trainable_ops: int) -> list[str]:
    """Return the lines before training: the model's name and the training parameters."""
    settings = info.settings
    loss = next(iter(info.losses.values()))
    loss_title = LOSS_TITLES.get(loss, loss)
    reduction = "sum" if settings.reduction == "sum" else "sum over batch size"
    return [
        f"{'Package' if state.package else 'Model'} Filename {state.name}",
        "== training parameter ==",
        f"- learning_rate        = {settings.learning_rate:g}",
        f"- batch_size           = {settings.batch_size}",
        f"- loss_info            = {{loss = {loss_title}, reduction = {reduction}}}",
        f"- optimizer            = {settings.optimizer}",
        f"- num_of_trainable_ops = {num_trainable_ops}",
        "=" * 24,
    ]


def format_epoch(epoch: Epoch, info: RunInfo, show_accuracy: bool) -> str:
    """Return the line with an epoch's step time and metrics."""
    # Upstream reports the loss per step, so with the reduction "sum" it grows with the batch.
    batch_size = info.settings.batch_size or DEFAULT_BATCH_SIZE
    loss_scale = batch_size if info.settings.reduction == "sum" else 1
    metrics = {
        "loss": epoch.loss * loss_scale,
        "categorical_accuracy": epoch.accuracy if show_accuracy else None,
        "val_loss": None if epoch.val_loss is None else epoch.val_loss * loss_scale,
        "val_categorical_accuracy": epoch.val_accuracy if show_accuracy else None,
    }
    parts = [
        f"Epoch {epoch.epoch}/{info.settings.epochs}",
        f"time: {epoch.ms_per_step:.3f}ms/step",
    ]
    # "[0]" is the index of the output.
    parts += [f"{name}: [0] {value:.4f}" for name, value in metrics.items() if value is not None]
    return " - ".join(parts)


def format_timing(
    phases: PhaseProfiler, epochs: Sequence[Epoch], steps_per_epoch: int
) -> list[str]:
    """Return the lines with the duration of each phase and of each epoch."""
    lines = [f"{name:<12} takes {ms:.4f} ms" for name, ms in phases.duration_ms.items()]
    for epoch in epochs:
        epoch_ms = epoch.ms_per_step * steps_per_epoch
        lines.append(f"- Epoch {epoch.epoch}      takes {epoch_ms:.4f} ms")
    return [_SEPARATOR, *lines, _SEPARATOR]


def format_memory(phases: PhaseProfiler) -> list[str]:
    """Return the lines with the peak memory of each phase; none if memory was not polled."""
    if not phases.polls_memory:
        return []
    lines = []
    for measure in "RSS", "HWM", "PSS":
        lines.append(measure)
        for name, peaks in phases.peak_kb.items():
            lines.append(f"- {name:<12} takes {peaks[measure]} kb")
        lines.append(_SEPARATOR)
    return lines
