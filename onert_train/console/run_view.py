"""A run as it happens: notes, settings, the progress bar and a row per epoch."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

from ..machine import megabytes
from ..settings import by_output
from ..tasks.figures import TITLES, Evaluation, headline
from ..tasks.teaching.teacher import TEACHER
from ..training.results import Epoch, Observer, RunInfo
from .curves import start_is_comparable
from .figures import capital
from .screen import Screen, counted, number, percent

if TYPE_CHECKING:
    from rich.progress import Progress

REDRAW_SECONDS = 0.2
_RANKING = (TITLES["ap50"], TITLES["auc"])  # Steps do not measure these.
_Figures = tuple[float | None, tuple[str, str] | None]  # A loss, and the headline figure.


def _column(accuracy: float | None, metrics: Mapping[str, float] | None) -> tuple[str, str] | None:
    if metrics and "perplexity" in metrics:
        return TITLES["perplexity"], number(metrics["perplexity"])
    figure = headline(accuracy, metrics)
    return figure and (figure[0], percent(figure[1]))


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
        if time.monotonic() - self._drawn_at < REDRAW_SECONDS:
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
    _validates = _imitates = False

    def on_start(self, info: RunInfo) -> None:
        settings, self._validates, self._headers = info.settings, bool(info.validation_samples), ()
        self._info = info
        if settings.quantize and not settings.epochs:
            return
        self._imitates = list(info.losses) == [TEACHER]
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
                ("Job", settings.task or ""),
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
                (
                    "Loss",
                    f"{' + '.join(losses)}{weighted}, reduction {settings.reduction}"
                    + " over the tokens" * (settings.task == "language"),
                ),
                ("Optimizer", ", ".join(filter(None, optimizer))),
                ("Engine", ", ".join(engine)),
                ("Memory", f"{megabytes(info.planned_bytes)} planned"),
            ]
        )
        self.screen.line()

    def show_start(self, before: Evaluation | None, head: Epoch | None) -> None:
        if before:
            figure = _column(before.accuracy, before.metrics)
            loss = before.loss if start_is_comparable(before, self._info) else None
            self._row("start", {"Val " * self._validates: (loss, figure)}, "")
            self._outputs(before.losses, None)
        if head:
            self._epoch("head", head)

    def on_epoch(self, epoch: Epoch) -> None:
        self._epoch(str(epoch.epoch), epoch)

    def _epoch(self, title: str, epoch: Epoch) -> None:
        parts = {
            "": (epoch.loss, _column(epoch.accuracy, epoch.metrics)),
            "Val ": (epoch.val_loss, _column(epoch.val_accuracy, epoch.val_metrics)),
        }
        self._row(title, parts, f"{epoch.ms_per_step:.2f}")
        self._outputs(epoch.losses, epoch.val_losses)

    def _row(self, title: str, parts: Mapping[str, _Figures], time: str) -> None:
        """Columns have fixed widths, so that rows printed one by one form a table."""
        cells, table = {"Epoch": title, "ms/step": time}, self.screen.new_table(not self._headers)
        for part, (loss, figure) in parts.items():
            cells[capital(f"{part}loss")] = number(loss)
            cells |= {capital(part + figure[0]): figure[1]} if figure else {}
        if not self._headers:
            own = [figure[0] for _, figure in parts.values() if figure][:1]
            shown = [TITLES["agreement"]] if own and self._imitates else own
            trained = ["Loss", *(capital(name) for name in shown if name not in _RANKING)]
            held_out = [f"Val {name}" for name in ("loss", *own)] * self._validates
            self._headers = ["Epoch", *trained, *held_out, "ms/step"]
        for header in self._headers:
            width = 5 if header == "Epoch" else max(10, len(header))
            table.add_column(header, justify="right", width=width)
        table.add_row(*(cells.get(header, "") for header in self._headers))
        self.screen.console.print(table)

    def _outputs(
        self, losses: Mapping[str, float] | None, held_out: Mapping[str, float] | None
    ) -> None:
        for name, loss in (losses or {}).items():
            more = f", validation {number(held_out[name])}" if held_out else ""
            self.screen.line(f"{'':8}{number(loss):>10}{more} at '{name}'", "dim")
