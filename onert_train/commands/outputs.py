"""The files that a training run writes."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ..console import gallery
from ..console.plots import check_plot, write_plot
from ..console.report import write_run_report
from ..console.screen import Screen
from ..data.given import Data, files_of
from ..edits.adapter_file import require_only_adapters
from ..edits.export import check_savable
from ..errors import Error, WriteError
from ..files import check_writable, require_apart, require_distinct, write_file
from ..model import Model, state_of
from ..settings import flag
from ..training.comparison import is_worse
from ..training.learner import Learner
from ..training.prediction import sample_pictures
from ..training.problem import Problem
from ..training.results import History
from ..upstream.checkpoint import serialize_checkpoint
from ..upstream.circle_plus import export_circle, export_circle_plus, require_expressible
from .arguments import DATA_OPTIONS, Options, side_files
from .language import show_before_and_after

_MODELS = ("output", "export_circle", "export_circleplus")
_WITH_WEIGHTS = (*_MODELS, "save_adapter")
_FILES = (*_WITH_WEIGHTS, "export_checkpoint", "report", "plot", "log")
_REPORTED = (
    "data",
    "inputs",
    "targets",
    *DATA_OPTIONS,
    "tokenizer",
    "sequence_length",
    "sample_rate",
)
_REPORTED_EDITS = ("num_classes", "dequantize", "output")


class Outputs:
    """On all ranks but the first, it has no options and so writes nothing."""

    def __init__(self, model: Model, options: Options, screen: Screen) -> None:
        self._model, self._options, self._screen = model, options, screen
        self._paths = {name: options[name] for name in _FILES if name in options}
        self._source, self._start = model.copy(), state_of(model)
        self._run: tuple[Problem, Learner] | None = None
        self.is_checkpointed = False

    def check_paths(self) -> None:
        state, paths = state_of(self._model), self._paths
        require_distinct((flag(name), path) for name, path in paths.items())
        require_apart([path for name, path in paths.items() if name not in _MODELS], [state.name])
        for option, source in side_files(self._options).items():
            others = (path for name, path in paths.items() if name != f"save_{option}")
            require_apart(others, [source])
        for name, path in paths.items():
            if name == "output":
                check_savable(state, path)
            elif name == "plot":
                check_plot(Path(path))
            else:
                check_writable(path, len(state.file.data) * name.startswith("export"))

    def attach(self, problem: Problem, learner: Learner, data: Data) -> None:
        """Refuses a run that would overwrite its data, or that a format asked for cannot hold."""
        require_apart(self._paths.values(), files_of(data))
        self._run, self._start, self._data = (problem, learner), state_of(self._model), data
        if "save_adapter" in self._paths:
            require_only_adapters(problem.trainable)
        if "export_circleplus" in self._paths:
            require_expressible(learner.info())
        if "export_checkpoint" in self._paths:
            serialize_checkpoint(learner)

    def export_checkpoint(self) -> None:
        if self._run and "export_checkpoint" in self._paths:
            write_file(self._paths["export_checkpoint"], serialize_checkpoint(self._run[1]))

    def write(self, history: History) -> None:
        paths = self._paths
        with self._rescuing():
            self._keep_the_better_source(history)
        for name, path in paths.items():
            with self._rescuing() if name in _WITH_WEIGHTS else nullcontext():
                self._write(name, path, history)
            self._screen.line(f"Wrote {path}", "green")
        if paths.keys().isdisjoint(_WITH_WEIGHTS):
            self._screen.line("No model was written; give -o FILE to keep it.")
        self._show_answers(history)

    @contextmanager
    def _rescuing(self) -> Iterator[None]:
        try:
            yield
        except WriteError:
            self.rescue("unsaved", Path.cwd())
            raise

    def _write(self, option: str, path: str, history: History) -> None:
        """The log has been written as the run went."""
        assert self._run is not None
        state, info = state_of(self._model), history.info
        match option:
            case "output":
                self._model.save(path)
            case "save_adapter":
                self._model.save_adapter(path)
            case "export_circle":
                write_file(path, export_circle(state))
            case "export_circleplus":
                write_file(path, export_circle_plus(state, self._run[0].trainable, info))
            case "export_checkpoint":
                self.export_checkpoint()
            case "report":
                extra = {name: self._options.get(name) for name in _REPORTED + _REPORTED_EDITS}
                write_run_report(Path(path), history, {"model": state.name, **extra})
            case "plot":
                settings = replace(info.settings, loss_at=())
                shown = sample_pictures(state, self._data, settings, gallery.MOST)
                write_plot(Path(path), history, history.final, shown)

    def _show_answers(self, history: History) -> None:
        assert self._run is not None
        problem, learner = self._run
        if problem.task.job == "language" and history.epochs and self._options:
            learner.rest()
            show_before_and_after(
                self._screen, problem, state_of(self._model), self._data, history.info.settings
            )

    def _keep_the_better_source(self, history: History) -> None:
        """A smoke run has no figures, but it has trained on noise."""
        before, after, source = history.before, history.after, Path(self._start.name)
        written = (Path(self._paths[name]).resolve() for name in _MODELS if name in self._paths)
        is_harmed = is_worse(after, before) if before and after else bool(history.epochs)
        if (is_harmed or "quantize" in self._options) and source.resolve() in written:
            self._source.save(path := self._free_name(source, "before"))
            self._screen.line(f"The source is overwritten, so a copy of it is in {path}", "yellow")

    def _free_name(self, base: Path, why: str) -> Path:
        suffix = ".zip" if self._start.package else base.suffix
        names = (f"{base.stem}.{why}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
        return next(path for path in map(base.with_name, names) if not path.exists())

    def rescue(self, why: str, folder: Path | None = None) -> None:
        """Keeps what an unfinished run has learned, under a name that replaces nothing."""
        if not self._run or not self._options:
            return
        screen, (problem, learner) = Screen(stderr=True, expendable=True), self._run
        state = state_of(self._model)
        if self.is_checkpointed and not folder:
            saved = self._options["checkpoint_dir"]
            screen.line(f"The run so far is saved in {saved}; the same command continues it.")
            return
        wanted = next((self._paths[name] for name in _MODELS if name in self._paths), None)
        if state is self._start or (problem.task.is_synthetic and not wanted):
            return
        base = Path(wanted or Path(state.name).resolve().name)
        path = self._free_name((folder or base.parent) / base.name, why)
        try:
            self._model.save(path)
            self.export_checkpoint()
            when = f"after {learner.updates} steps" if learner.updates else "so far"
            screen.line(f"The weights {when} are in {path}")
        except Error as error:
            screen.line(f"The weights so far could not be kept: {error}")
