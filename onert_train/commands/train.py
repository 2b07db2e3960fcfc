"""The `train` command."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from ..console.curves import show_loss_curve
from ..console.listing import graph_lines
from ..console.results_view import show_outcome, show_profile
from ..console.run_view import ProgressView, RunView
from ..console.screen import Screen
from ..console.upstream_view import UpstreamView
from ..data.columns import Notify
from ..data.given import Data
from ..errors import DivergedError
from ..model import Model, fit_model, state_of
from ..settings import Settings
from ..tasks.figures import Evaluation
from ..training.cluster import get_cluster
from ..training.fit import Hooks
from ..training.learner import Learner
from ..training.problem import Problem
from ..training.results import Epoch, History, StopRequested
from ..upstream import checkpoint, text
from ..upstream.circle_plus import stored_operator_count, stored_settings
from ..upstream.measure import Phases
from ..upstream.raw_run import plain, raw_data, split_in_batches
from .arguments import (
    DATA_OPTIONS,
    Options,
    make_data,
    make_settings,
    open_model,
    with_head_replaced,
)
from .outputs import Outputs
from .signals import stop_requests


def run(options: Options) -> None:
    cluster = get_cluster(bool(options.get("distributed")))
    is_raw, screen = _is_raw(options), Screen(quiet=cluster.rank > 0, expendable=True)
    phases = Phases(bool(options.get("mem_poll")))
    phases.begin("MODEL_LOAD")
    model = open_model(options)
    phases.begin("PREPARE")
    settings, saved = make_settings(model, options), None
    if "checkpoint" in options:
        saved = checkpoint.read_saved(Path(options["checkpoint"]), state_of(model).graph)
        model = Model(checkpoint.with_constants_of(saved, state_of(model)))
        settings = plain(settings)
    view = _upstream_view(model, options, screen) if is_raw else RunView(screen)
    outputs = Outputs(model, {} if cluster.rank else options, view.screen)
    outputs.check_paths()
    if options.get("dequantize"):
        model.dequantize()
    if is_raw:  # The size of a raw sample follows from the head.
        settings = with_head_replaced(model, settings)
    data, settings = _data(model, options, settings, view)
    listing = [] if is_raw else list(graph_lines(state_of(model).file.graph, shortened=True))

    with view, ExitStack() as signals:
        hooks = _Command(options, settings, data, outputs, view, phases, signals, saved, listing)
        try:
            history = fit_model(model, data, settings, view, hooks)
        except (StopRequested, Exception) as error:
            outputs.rescue("last-good" if isinstance(error, Exception) else "interrupted")
            if isinstance(error, StopRequested | DivergedError):
                cluster.agree(None)  # All ranks are here; none may end rank 0's saving.
            raise
        outputs.write(history)
    if phases.polls_memory:
        screen.lines(text.memory(phases))


@dataclass
class _Command(Hooks):
    """What the command line adds to a run: signals, upstream's ways, and its files."""

    options: Options
    settings: Settings
    data: Data
    outputs: Outputs
    view: ProgressView
    phases: Phases
    signals: ExitStack
    saved: checkpoint.Saved | None
    listing: list[str]  # It waits for the checks, so that an error stands alone.

    def __post_init__(self) -> None:
        self.may_idle = "raw_inputs" in self.options and self.settings.train_last == 0

    def split(self, problem: Problem, data: Data, settings: Settings, notify: Notify) -> Problem:
        if "raw_inputs" not in self.options:
            return super().split(problem, data, settings, notify)
        if self.may_idle:
            notify("Warning: no operator trains, so the weights stay as they are.")
        return split_in_batches(problem, settings, self.options.get("metric") == 0)

    def on_ready(self, problem: Problem, learner: Learner) -> None:
        self.outputs.attach(problem, learner, self.data)
        self.view.stop_requested = self.signals.enter_context(stop_requests()).is_set
        self.phases.begin("EXECUTE")

    def on_checked(self) -> None:
        if self.listing:
            self.view.screen.lines(self.listing, "dim")
        self.listing = []

    def on_begun(self, learner: Learner) -> None:
        if self.saved:
            checkpoint.load_optimizer(self.saved, learner)

    def on_started(self, before: Evaluation | None, head: Epoch | None) -> None:
        self.view.show_start(before, head)

    def on_ended(self, history: History) -> None:
        view, screen = self.view, self.view.screen
        self.phases.end()
        view.close()
        if isinstance(view, UpstreamView):
            view.output.lines(
                text.timing(self.phases, history.epochs, history.info.steps_per_epoch)
            )
        else:
            show_loss_curve(screen, history)
        show_profile(screen, history.profile, len(history.epochs) * history.info.steps_per_epoch)
        if not isinstance(view, UpstreamView):
            show_outcome(screen, history)

    def on_epoch(self, learner: Learner) -> None:
        self.outputs.export_checkpoint()

    def on_checkpointed(self) -> None:
        self.outputs.is_checkpointed = True


def _is_raw(options: Options) -> bool:
    if ("raw_inputs" in options) != ("raw_targets" in options):
        raise click.UsageError("--load_input:raw and --load_expected:raw go together.")
    others = {"data", "inputs", "targets", "validation_data", "sample_weights"}
    if "raw_inputs" in options and others & options.keys():
        raise click.UsageError("Raw files and other data exclude each other.")
    if "raw_inputs" in options and (
        options.get("num_classes") == "auto" or "add_classes" in options
    ):
        raise click.UsageError("Raw files do not say how many classes they have.")
    return "raw_inputs" in options


def _upstream_view(model: Model, options: Options, screen: Screen) -> UpstreamView:
    count = options.get("num_of_trainable_ops", stored_operator_count(state_of(model)))
    return UpstreamView(screen, state_of(model), count, options.get("metric") == 0)


def _data(
    model: Model, options: Options, settings: Settings, view: ProgressView
) -> tuple[Data, Settings]:
    state = state_of(model)
    if "raw_inputs" in options:
        files = Path(options["raw_inputs"]), Path(options["raw_targets"])
        more: dict[str, Any] = {name: options.get(name) for name in DATA_OPTIONS}
        data = raw_data(state, settings, *files, **more)
        return data, replace(plain(settings), shuffle=False)
    if stored := stored_settings(state):
        view.on_note(f"The model's circle+ metadata sets {', '.join(stored)}; flags override it.")
    return make_data(options), settings
