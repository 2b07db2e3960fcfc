"""`RunView`: what `train` prints during a run, which is its settings and a row per epoch."""

from collections.abc import Mapping

from ..machine import format_size
from ..settings import Settings, split_by_output
from ..tasks.distillation.loss import AGREEMENT
from ..tasks.distillation.teacher import TEACHER
from ..tasks.metrics.definitions import MetricValue, find_main_score, get_metric_definition
from ..tasks.metrics.results import Evaluation
from ..tasks.registry import get_task
from ..training.results import Epoch, RunInfo
from .curves import is_initial_loss_comparable
from .formatting import capitalize_title, format_count, format_metric_value, format_number
from .progress_view import ProgressView
from .screen import Screen

_VALIDATION_PREFIX = "Val "
_EPOCH_COLUMN_WIDTH = 5
_MIN_COLUMN_WIDTH = 10
_NEUTRAL_VALUES = (None, 0, "none", "constant")  # An optimizer setting with no effect is not shown.


class RunView(ProgressView):
    """Prints a training run's settings, and then a table that grows by one row per epoch."""

    _info: RunInfo  # Set by `on_start`.

    def __init__(self, screen: Screen) -> None:
        super().__init__(screen)
        self._headers: list[str] = []  # Chosen when the first row is printed.

    def on_start(self, info: RunInfo) -> None:
        self._info = info
        self._headers = []
        only_converts = info.settings.quantize and not info.settings.epochs
        if not only_converts:
            _show_settings(self.screen, info)
        if self.initial_evaluation:
            self._show_initial_row(self.initial_evaluation)
        if self.head_epoch:  # The last of the earlier epochs in which only the last layer trained.
            self._show_epoch_row("head", self.head_epoch)

    def on_epoch(self, epoch: Epoch) -> None:
        self._show_epoch_row(str(epoch.epoch), epoch)

    def _show_initial_row(self, before: Evaluation) -> None:
        metric = _choose_metric(before.accuracy, before.metrics)
        loss = before.loss if is_initial_loss_comparable(before, self._info) else None
        prefix = _VALIDATION_PREFIX if self._info.validation_samples else ""
        self._show_row({"Epoch": "start", **_make_cells(prefix, loss, metric)}, metric)
        self._show_output_losses(before.losses, None)

    def _show_epoch_row(self, label: str, epoch: Epoch) -> None:
        metric = _choose_metric(epoch.accuracy, epoch.metrics)
        val_metric = _choose_metric(epoch.val_accuracy, epoch.val_metrics)
        cells = {"Epoch": label, "ms/step": f"{epoch.ms_per_step:.2f}"}
        cells |= _make_cells("", epoch.loss, metric)
        cells |= _make_cells(_VALIDATION_PREFIX, epoch.val_loss, val_metric)
        self._show_row(cells, metric or val_metric)
        self._show_output_losses(epoch.losses, epoch.val_losses)

    def _show_row(self, cells: Mapping[str, str], metric: MetricValue | None) -> None:
        """Print cells by header. The first row also prints the headers, which `metric` decides.

        Columns have fixed widths, so that rows printed one by one form a table.
        """
        is_first_row = not self._headers
        if is_first_row:
            self._headers = _make_headers(self._info, metric)
        table = self.screen.new_table(show_header=is_first_row)
        for header in self._headers:
            min_width = _EPOCH_COLUMN_WIDTH if header == "Epoch" else _MIN_COLUMN_WIDTH
            table.add_column(header, justify="right", width=max(min_width, len(header)))
        table.add_row(*(cells.get(header, "") for header in self._headers))
        self.screen.console.print(table)

    def _show_output_losses(
        self, losses: Mapping[str, float] | None, val_losses: Mapping[str, float] | None
    ) -> None:
        """Print each output's loss below the row's total, for a run with several losses."""
        for name, loss in (losses or {}).items():
            validation = f", validation {format_number(val_losses[name])}" if val_losses else ""
            self.screen.line(f"{'':8}{format_number(loss):>10}{validation} at '{name}'", "dim")


def _choose_metric(
    accuracy: float | None, metrics: Mapping[str, float] | None
) -> MetricValue | None:
    """Return the one metric that the table of epochs shows beside the loss."""
    for key, value in (metrics or {}).items():
        # A metric such as perplexity asks for this column. Otherwise the main score gets it.
        if get_metric_definition(key).has_column:
            return MetricValue(get_metric_definition(key), value)
    return find_main_score(accuracy, metrics)


def _make_cells(prefix: str, loss: float | None, metric: MetricValue | None) -> dict[str, str]:
    """Return a loss and a metric as text, by column header. `prefix` begins each header."""
    cells = {capitalize_title(f"{prefix}loss"): format_number(loss)}
    if metric:
        header = capitalize_title(prefix + metric.definition.title)
        cells[header] = format_metric_value(metric.definition.key, metric.value)
    return cells


def _make_headers(info: RunInfo, metric: MetricValue | None) -> list[str]:
    headers = ["Epoch", "Loss"]
    if metric:
        # Training on a teacher alone has no labels, so it measures agreement with the teacher.
        has_only_teacher = list(info.losses) == [TEACHER]
        training_metric = (
            get_metric_definition(AGREEMENT) if has_only_teacher else metric.definition
        )
        if not training_metric.needs_all_samples:  # Such a metric is not computed while training.
            headers.append(capitalize_title(training_metric.title))
    if info.validation_samples:
        headers.append(f"{_VALIDATION_PREFIX}loss")
        if metric:
            headers.append(_VALIDATION_PREFIX + metric.definition.title)
    return [*headers, "ms/step"]


def _show_settings(screen: Screen, info: RunInfo) -> None:
    settings = info.settings
    data = format_count(info.samples, "sample")
    if info.validation_samples:
        data += f", and {info.validation_samples:,} for validation"
    epochs = format_count(settings.epochs or 0, "epoch")
    steps = format_count(info.steps_per_epoch, "step")
    trained = format_count(info.trained_parameters, "parameter")
    if info.caches_front:  # The frozen first layers run only once per sample.
        trained += "; the frozen backbone's features are cached"
    screen.line()
    screen.key_values(
        [
            ("Task", settings.task or ""),
            ("Data", data),
            ("Run", f"{epochs} of {steps}, batch {settings.batch_size}, seed {settings.seed}"),
            ("Trains", trained),
            ("Loss", _describe_loss(info)),
            ("Optimizer", _describe_optimizer(settings)),
            ("Engine", _describe_engine(info)),
            ("Memory", f"{format_size(info.planned_bytes)} planned"),
        ]
    )
    screen.line()


def _describe_loss(info: RunInfo) -> str:
    settings = info.settings
    if len(info.losses) > 1:
        text = " + ".join(f"{loss} at '{output}'" for output, loss in info.losses.items())
    else:
        text = "".join(info.losses.values())
    for output, weight in split_by_output(settings.loss_weight).items():
        text += f", weight {weight:g} for '{output}'"
    text += f", reduction {settings.reduction}"
    unit = get_task(settings.task).loss_unit if settings.task else "sample"
    if unit != "sample":
        text += f" over the {unit}s"
    return text


def _describe_optimizer(settings: Settings) -> str:
    phrases: list[str] = [settings.optimizer]
    if settings.learning_rate is not None:
        phrases.append(f"learning rate {settings.learning_rate:g}")
    optional = {
        "momentum": settings.momentum,
        "schedule": settings.schedule,
        "warmup": settings.warmup,
        "step scale": settings.step_scale,
        "layer decay": None if settings.layer_decay == 1 else settings.layer_decay,
        "L2-SP": settings.l2_sp,
        "weight decay": settings.weight_decay,
        "clip norm": settings.clip_norm,
    }
    phrases += [
        f"{name} {value}" for name, value in optional.items() if value not in _NEUTRAL_VALUES
    ]
    return ", ".join(phrases)


def _describe_engine(info: RunInfo) -> str:
    phrases = [
        f"backend {info.backend}",
        format_count(info.settings.threads or 1, "thread"),
        f"micro-batch {info.micro_batch}",
    ]
    if info.settings.precision == "mixed":
        phrases.append("mixed precision")
    if info.ranks > 1:
        phrases.append(format_count(info.ranks, "rank"))
    if info.recomputes:
        phrases.append("recomputing activations")
    return ", ".join(phrases)
