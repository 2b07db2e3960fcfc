"""The `train` command."""

from pathlib import Path

import click

from ..console.listing import graph_lines
from ..console.results_view import show_loss_curve, show_profile, summary
from ..console.run_view import ProgressView, RunView
from ..console.screen import Screen
from ..console.upstream_view import UpstreamView
from ..errors import DivergedError, Error
from ..model import Model
from ..settings import Settings
from ..training.cluster import get_cluster
from ..training.fit import Run, start_run
from ..training.results import History, StopRequested
from ..upstream import checkpoint, text
from ..upstream.circle_plus import stored_operator_count, stored_settings
from ..upstream.measure import Phases
from ..upstream.raw_run import plain, raw_data, start_raw_run
from .arguments import Options, edit_model, make_data, make_settings, open_model
from .outputs import Outputs
from .signals import stop_requests


def run(options: Options) -> None:
    is_first = get_cluster(bool(options.get("distributed"))).rank == 0
    is_raw, screen = _is_raw(options), Screen(quiet=not is_first)
    phases = Phases(bool(options.get("mem_poll")))
    with phases.phase("MODEL_LOAD"):
        model = open_model(options)
    settings = make_settings(model, options)
    view = _upstream_view(model, options, screen) if is_raw else RunView(screen)
    outputs = Outputs(model, options if is_first else {}, view.screen)
    outputs.check_paths()

    with view:
        with phases.phase("PREPARE"):
            started = _start(model, options, settings, view)
            outputs.check_formats(started)
        with stop_requests() as requested:
            view.stop_requested = requested.is_set
            started.after_epoch = lambda: outputs.export_checkpoint(started)
            with phases.phase("EXECUTE"):
                history = _fit(started, outputs if is_first else None)
            if is_raw:
                screen.lines(text.timing(phases, history.epochs, history.info.steps_per_epoch))
            view.close()
            _conclude(view.screen, history, is_raw)
            if is_first:
                outputs.write(started, history)
    if phases.polls_memory:
        screen.lines(text.memory(phases))


def _is_raw(options: Options) -> bool:
    if ("raw_inputs" in options) != ("raw_targets" in options):
        raise click.UsageError("--load_input:raw and --load_expected:raw go together.")
    if "raw_inputs" in options and options.keys() & {
        "data",
        "inputs",
        "targets",
        "validation_data",
    }:
        raise click.UsageError("Raw files and other data exclude each other.")
    return "raw_inputs" in options


def _upstream_view(model: Model, options: Options, screen: Screen) -> UpstreamView:
    count = options.get("num_of_trainable_ops", stored_operator_count(model._network))
    return UpstreamView(screen, model._network, count, options.get("metric") == 0)


def _start(model: Model, options: Options, settings: Settings, view: ProgressView) -> Run:
    network, saved = model._network, None
    if "checkpoint" in options:
        saved = checkpoint.read_checkpoint(Path(options["checkpoint"]), network.graph())
        checkpoint.load_constants(saved, network)
        settings = plain(settings)
    edit_model(model, options, settings)
    if "raw_inputs" in options:
        files = Path(options["raw_inputs"]), Path(options["raw_targets"])
        data = raw_data(
            network, settings, *files, options.get("input_mean"), options.get("input_std")
        )
        started = start_raw_run(network, data, settings, options.get("metric") == 0, view)
    else:
        view.screen.lines(graph_lines(network.source.graph, shortened=True), "dim")
        if stored := stored_settings(network):
            view.on_note(
                f"The model's circle+ metadata sets {', '.join(stored)}; flags override it."
            )
        started = start_run(network, make_data(options), settings, view)
    if saved:
        checkpoint.load_optimizer(saved, started.trainer)
    return started


def _fit(started: Run, outputs: Outputs | None) -> History:
    try:
        return started.fit()
    except (StopRequested, Error) as error:
        if outputs:
            outputs.rescue(started, "last-good" if isinstance(error, Error) else "interrupted")
        if isinstance(error, StopRequested | DivergedError):
            started.trainer.cluster.agree(None)  # All ranks are here; none may end rank 0's saving.
        raise


def _conclude(screen: Screen, history: History, is_raw: bool) -> None:
    if not is_raw:
        show_loss_curve(screen, history.epochs)
    show_profile(screen, history.profile, len(history.epochs) * history.info.steps_per_epoch)
    if not is_raw:
        screen.line()
    if history.final and not is_raw:
        part = "validation" if history.info.validation_samples else "training"
        screen.line(f"The model as written, on the {part} data: {summary(history.final)}", "bold")
