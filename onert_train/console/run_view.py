"""A run as it happens: notes, settings, the progress bar and a row per epoch."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Self

from ..machine import megabytes
from ..settings import by_output
from ..tasks.scoring import Evaluation
from ..training.results import Epoch, Observer, RunInfo
from .screen import Screen, counted, number, percent

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECONDS = 0.2
_COLUMNS = ("Epoch", "Loss", "Accuracy", "Val loss", "Val accuracy", "ms/step")


class ProgressView(Observer):
    """Notes, and in a terminal a bar that vanishes at the end. Use it as a context manager."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self._bar: Progress | None = None
        self._drawn_at = time.monotonic()
        self.stop_requested: Callable[[], bool] = lambda: False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def should_stop(self) -> bool:
        return self.stop_requested()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def show_start(self, before: Evaluation | None, head: Epoch | None) -> None:
        """What came ahead of the first epoch."""

    def on_note(self, text: str) -> None:
        self.screen.note(text)

    def on_progress(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        if not self.screen.console.is_terminal:
            return
        bar = self._bar = self._bar or self._new_bar()
        # Each stage keeps its own task, so that validation does not reset the time left.
        if not any(task.description == stage for task in bar.tasks):
            bar.add_task(stage, total=total, completed=done)
        for task in bar.tasks:
            if task.description == stage and done < task.completed:
                bar.reset(task.id)
            bar.update(task.id, visible=task.description == stage)
            if task.description == stage:
                bar.update(task.id, total=total, completed=done)
        bar.refresh()

    def _new_bar(self) -> "Progress":
        from rich import progress  # Slow to import, and a pipe never needs it.

        bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self.screen.console,
            auto_refresh=False,
            transient=True,
        )
        bar.start()
        return bar


class RunView(ProgressView):
    _headers: Sequence[str] = ()
    _validates = False

    def on_start(self, info: RunInfo) -> None:
        settings, self._validates = info.settings, bool(info.validation_samples)
        data = counted(info.samples, "sample")
        if info.validation_samples:
            data += f", and {info.validation_samples:,} for validation"
        losses = [
            f"{loss} at '{name}'" if len(info.losses) > 1 else loss
            for name, loss in info.losses.items()
        ]
        weights = by_output(settings.loss_weight)
        weighted = "".join(f", weight {weight:g} for '{name}'" for name, weight in weights.items())
        optimizer = [
            settings.optimizer,
            f"learning rate {settings.learning_rate:g}"
            if settings.learning_rate is not None
            else "",
        ]
        for name in ("momentum", "schedule", "warmup", "step_scale", "weight_decay", "clip_norm"):
            if getattr(settings, name) not in (None, 0, "none", "constant"):
                optimizer.append(f"{name.replace('_', ' ')} {getattr(settings, name)}")
        engine = [
            f"backend {info.backend}",
            counted(settings.threads or 1, "thread"),
            f"micro-batch {info.micro_batch}",
        ]
        engine += [counted(info.ranks, "rank")] * (info.ranks > 1) + [
            "recomputing"
        ] * info.recomputes
        self.screen.line()
        self.screen.facts(
            [
                ("Data", data),
                (
                    "Run",
                    f"{counted(settings.epochs, 'epoch')} of "
                    f"{counted(info.steps_per_epoch, 'step')}, batch {settings.batch_size}, seed "
                    f"{settings.seed}",
                ),
                (
                    "Trains",
                    counted(info.trained_parameters, "parameter")
                    + "; the frozen front is cached" * info.caches_front,
                ),
                ("Loss", f"{' + '.join(losses)}{weighted}, reduction {settings.reduction}"),
                ("Optimizer", ", ".join(filter(None, optimizer))),
                ("Engine", ", ".join(engine)),
                ("Memory", f"{megabytes(info.planned_bytes)} planned"),
            ]
        )
        self.screen.line()

    def show_start(self, before: Evaluation | None, head: Epoch | None) -> None:
        if before:
            figures = number(before.loss), percent(before.accuracy)
            parts = [("", ""), figures] if self._validates else [figures, ("", "")]
            self._row("start", *parts[0], *parts[1], "")
            self._outputs(before.losses, None)
        if head:
            self._epoch("head", head)

    def on_epoch(self, epoch: Epoch) -> None:
        self._epoch(str(epoch.epoch), epoch)

    def _epoch(self, title: str, epoch: Epoch) -> None:
        trained = number(epoch.loss), percent(epoch.accuracy)
        held_out = number(epoch.val_loss), percent(epoch.val_accuracy)
        self._row(title, *trained, *held_out, f"{epoch.ms_per_step:.2f}")
        self._outputs(epoch.losses, epoch.val_losses)

    def _row(self, *texts: str) -> None:
        """Columns have fixed widths, so that rows printed one by one form a table."""
        cells = dict(zip(_COLUMNS, texts, strict=True))
        table = self.screen.new_table(show_header=not self._headers)
        if not self._headers:
            is_judged = bool(cells["Accuracy"] or cells["Val accuracy"])
            wanted = True, True, is_judged, self._validates, self._validates and is_judged, True
            self._headers = list(compress(_COLUMNS, wanted))
        for header in self._headers:
            width = 5 if header == "Epoch" else max(10, len(header))
            table.add_column(header, justify="right", width=width)
        table.add_row(*(cells[header] for header in self._headers))
        self.screen.console.print(table)

    def _outputs(
        self, losses: Mapping[str, float] | None, held_out: Mapping[str, float] | None
    ) -> None:
        for name, loss in (losses or {}).items():
            more = f", validation {number(held_out[name])}" if held_out else ""
            self.screen.line(f"{'':8}{number(loss):>10}{more} at '{name}'", "dim")
