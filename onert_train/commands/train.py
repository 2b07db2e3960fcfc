"""The `train` command: runs `fit` with a display, signal handling and the requested files."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click

from ..console.costs_view import show_cost_change
from ..console.curves import show_loss_curve
from ..console.graph_dump import format_graph
from ..console.profile_view import show_profile
from ..console.progress_view import ProgressView
from ..console.results_view import show_outcome
from ..console.run_view import RunView
from ..console.screen import Screen
from ..console.upstream_view import UpstreamView
from ..data.user_data import Data
from ..diagnostics.targets.check import measure_latencies
from ..errors import DivergedError, FailedCheckError
from ..messages import Notifier
from ..settings import Settings
from ..training.callbacks.base import Callback
from ..training.distributed import get_cluster
from ..training.live_model import LiveModel
from ..training.preparation import RunExtensions
from ..training.results import Epoch, History, StopRequested
from ..training.run import Run
from ..transforms.changes import dequantize_model
from ..upstream import checkpoint, log_format
from ..upstream.circle_plus import read_num_trainable_ops, read_stored_settings
from ..upstream.phase_profiler import PhaseProfiler
from ..upstream.raw_run import disable_auto_tuning, load_raw_data, split_whole_batches
from .arguments import (
    DATA_OPTIONS,
    Options,
    apply_num_classes,
    make_data,
    make_settings,
    open_model,
    select_options,
)
from .outputs import TrainingOutputs
from .signals import catch_stop_signals


def run_train(options: Options) -> None:
    """Train the model and write its files. If the run fails, save the weights trained so far.

    With raw data files, the run follows upstream, ONE's `onert_train`, and prints what it prints.
    """
    cluster = get_cluster(bool(options.get("distributed")))
    _check_raw_options(options)
    has_raw_data = "raw_inputs" in options
    screen = Screen(quiet=cluster.rank > 0, ignore_write_errors=True)
    phases = PhaseProfiler(bool(options.get("mem_poll")))
    phases.begin("MODEL_LOAD")
    model = open_model(options)

    phases.begin("PREPARE")
    settings = make_settings(model, options)
    upstream_checkpoint = None
    if "checkpoint" in options:
        path = Path(options["checkpoint"])
        upstream_checkpoint = checkpoint.read_upstream_checkpoint(path, model.state.graph)
        model.update(checkpoint.load_weights(upstream_checkpoint, model.state))
        settings = disable_auto_tuning(settings)
    view = _make_upstream_view(model, options, screen) if has_raw_data else RunView(screen)
    outputs = TrainingOutputs(model, options if cluster.rank == 0 else {}, view.screen)
    source = model.state
    outputs.check_paths()
    outputs.check_adapter_options()
    if options.get("dequantize"):
        model.update(dequantize_model(model.state))
    if has_raw_data:
        settings = apply_num_classes(model, settings)  # The head sets the size of a raw target.
        data = _load_raw_data(model, options, settings)
        settings = replace(disable_auto_tuning(settings), shuffle=False, allow_worse=True)
        graph_listing = []
    else:
        _announce_stored_settings(model, Notifier(view.on_note))
        data = make_data(options)
        graph_listing = format_graph(model.state.file.graph, shortened=True)

    with view, ExitStack() as signal_handlers:
        callback = _CommandCallback(
            outputs, view, phases, signal_handlers, upstream_checkpoint, graph_listing
        )
        extensions = RunExtensions([callback])
        if has_raw_data:
            extensions = replace(
                extensions,
                split=partial(split_whole_batches, adds_accuracy=_wants_accuracy(options)),
                keeps_classes=False,
                # As in upstream, `--num_of_trainable_ops 0` runs without training anything.
                allow_frozen=settings.train_last == 0,
            )
        try:
            history = model.fit(data, settings, view, extensions)
        except (StopRequested, Exception) as error:
            view.screen.show_held_warnings()
            outputs.rescue("interrupted" if isinstance(error, StopRequested) else "last-good")
            if isinstance(error, StopRequested | DivergedError):
                # All ranks raise these together. They wait here until rank 0 has saved the model.
                cluster.broadcast_object(None)
            raise
        try:
            has_failed = history.is_worse or history.misses_budget
            rejection = outputs.write(history, is_rejected=has_failed and not settings.allow_worse)
            # The files are safe before a runtime is started.
            if history.costs_after and cluster.rank == 0:
                show_cost_change(view.screen, history, measure_latencies([source, model.state]))
            if rejection:
                raise FailedCheckError(rejection)
        finally:
            view.screen.repeat_warnings()
    if phases.polls_memory:
        screen.lines(log_format.format_memory(phases))


@dataclass
class _CommandCallback(Callback):
    """Adds the command line's part to a run: signals, upstream's checkpoints, and the display."""

    outputs: TrainingOutputs
    view: ProgressView
    phases: PhaseProfiler
    signal_handlers: ExitStack  # Restores the previous handlers when the command ends.
    upstream_checkpoint: checkpoint.UpstreamCheckpoint | None  # From `--checkpoint`.
    graph_listing: list[str]  # Shown once the run has passed its checks, so errors stand out.

    def on_setup(self, run: Run) -> None:
        self.view.screen.show_held_warnings()  # `--quantize` may set up a second run.
        self.outputs.attach(run)
        stop_event = self.signal_handlers.enter_context(catch_stop_signals())
        self.view.is_stop_requested = stop_event.is_set
        self.phases.begin("EXECUTE")
        if self.graph_listing:
            self.view.screen.lines(self.graph_listing, "dim")
        self.graph_listing = []  # `--quantize` may set up a second run.

    def on_start(self, run: Run) -> None:
        if self.upstream_checkpoint and not run.is_resumed:
            checkpoint.load_optimizer(self.upstream_checkpoint, run.trainer)
        self.view.initial_evaluation = run.initial_evaluation
        self.view.head_epoch = run.progress.head

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        self.outputs.export_checkpoint()

    def on_end(self, run: Run, history: History) -> None:
        view = self.view
        steps_per_epoch = history.info.steps_per_epoch
        step_count = len(history.epochs) * steps_per_epoch
        self.phases.end()
        view.close()
        view.screen.hold_warnings()
        if isinstance(view, UpstreamView):
            timing = log_format.format_timing(self.phases, history.epochs, steps_per_epoch)
            view.stdout.lines(timing)
            show_profile(view.screen, history.profile, step_count)
        else:
            show_loss_curve(view.screen, history)
            show_profile(view.screen, history.profile, step_count)
            show_outcome(view.screen, history)


def _check_raw_options(options: Options) -> None:
    """Refuse options that do not go with upstream's raw data files."""
    if ("raw_inputs" in options) != ("raw_targets" in options):
        raise click.UsageError("--load_input:raw and --load_expected:raw go together.")
    if "raw_inputs" not in options:
        return
    if options.keys() & {"data", "inputs", "targets", "validation_data", "sample_weights"}:
        raise click.UsageError("Raw files and other data exclude each other.")
    if options.get("num_classes") == "auto" or "add_classes" in options:
        raise click.UsageError("Raw files do not say how many classes they have.")


def _wants_accuracy(options: Options) -> bool:
    """Return whether upstream's `--metric` selects the categorical accuracy, its metric 0."""
    return options.get("metric") == 0


def _make_upstream_view(model: LiveModel, options: Options, screen: Screen) -> UpstreamView:
    num_trainable_ops = options.get("num_of_trainable_ops", read_num_trainable_ops(model.state))
    return UpstreamView(screen, model.state, num_trainable_ops, _wants_accuracy(options))


def _load_raw_data(model: LiveModel, options: Options, settings: Settings) -> Data:
    inputs = Path(options["raw_inputs"])
    targets = Path(options["raw_targets"])
    keywords = select_options(options, DATA_OPTIONS)
    return load_raw_data(model.state, settings, inputs, targets, **keywords)


def _announce_stored_settings(model: LiveModel, notifier: Notifier) -> None:
    if stored := read_stored_settings(model.state):
        notifier.info(f"The model's circle+ metadata sets {', '.join(stored)}; flags override it.")
