"""The files that a training run writes."""

import itertools
from pathlib import Path

from ..console.plots import check_plot, write_plot
from ..console.report import write_run_report
from ..console.screen import Screen
from ..edits.export import check_savable
from ..errors import Error, SettingsError, WriteError
from ..files import check_writable, write_file
from ..model import Model, state_of
from ..training.learner import Learner
from ..training.problem import Problem
from ..training.results import History
from ..upstream.checkpoint import serialize_checkpoint
from ..upstream.circle_plus import export_circle, export_circle_plus, require_expressible
from .arguments import Options

_MODELS = ("output", "export_circle", "export_circleplus")
_FILES = (*_MODELS, "export_checkpoint", "report", "plot", "log")
_REPORTED = ("data", "inputs", "targets", "sample_weights", "input_mean", "input_std")
_REPORTED_EDITS = ("num_classes", "dequantize", "output")


class Outputs:
    """On all ranks but the first, it has no options and so writes nothing."""

    def __init__(self, model: Model, options: Options, screen: Screen) -> None:
        self._model, self._options, self._screen = model, options, screen
        self._paths = {name: options[name] for name in _FILES if name in options}
        self._run: tuple[Problem, Learner] | None = None
        self.is_checkpointed = False

    def check_paths(self) -> None:
        state, paths = state_of(self._model), self._paths
        targets = [Path(path).resolve() for path in paths.values()]
        others = [Path(path).resolve() for name, path in paths.items() if name not in _MODELS]
        if len(set(targets)) < len(targets) or Path(state.name).resolve() in others:
            raise SettingsError("two of the run's files have the same path, so one would be lost")
        for name, path in paths.items():
            if name == "output":
                check_savable(state, path)
            elif name == "plot":
                check_plot(Path(path))
            else:
                check_writable(path, len(state.file.data) * name.startswith("export"))

    def attach(self, problem: Problem, learner: Learner) -> None:
        """Refuses a run that the formats asked for cannot hold."""
        self._run = problem, learner
        if "export_circleplus" in self._paths:
            require_expressible(learner.info())
        if "export_checkpoint" in self._paths:
            serialize_checkpoint(learner)

    def export_checkpoint(self) -> None:
        if self._run and "export_checkpoint" in self._paths:
            write_file(self._paths["export_checkpoint"], serialize_checkpoint(self._run[1]))

    def write(self, history: History) -> None:
        paths, state = self._paths, state_of(self._model)
        assert self._run is not None
        try:
            if "output" in paths:
                self._model.save(paths["output"])
        except WriteError:
            self.rescue("unsaved", Path.cwd())
            raise
        if "export_circle" in paths:
            write_file(paths["export_circle"], export_circle(state))
        if "export_circleplus" in paths:
            chunks = export_circle_plus(state, self._run[0].trainable, history.info)
            write_file(paths["export_circleplus"], chunks)
        self.export_checkpoint()
        if "report" in paths:
            extra = {name: self._options.get(name) for name in _REPORTED + _REPORTED_EDITS}
            write_run_report(Path(paths["report"]), history, {"model": state.name, **extra})
        if "plot" in paths:
            write_plot(Path(paths["plot"]), history.epochs, history.final)
        for path in paths.values():
            self._screen.line(f"Wrote {path}", "green")
        if not paths.keys() & _MODELS:
            self._screen.line("No model was written; give -o FILE to keep it.")

    def rescue(self, why: str, folder: Path | None = None) -> None:
        """Keeps what an unfinished run has learned, under a name that replaces nothing."""
        if not self._run or not self._options:
            return
        screen, state, (problem, learner) = Screen(stderr=True), state_of(self._model), self._run
        if self.is_checkpointed and not folder:
            saved = self._options["checkpoint_dir"]
            screen.line(f"The run so far is saved in {saved}; the same command continues it.")
            return
        wanted = next((self._paths[name] for name in _MODELS if name in self._paths), None)
        if state is problem.state or (problem.task.is_synthetic and not wanted):
            return
        base = Path(wanted or Path(state.name).resolve().name)
        suffix = ".zip" if state.package else base.suffix
        names = (f"{base.stem}.{why}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
        paths = ((folder or base.parent) / name for name in names)
        path = next(path for path in paths if not path.exists())
        try:
            self._model.save(path)
            self.export_checkpoint()
            screen.line(f"The weights after {learner.updates} steps are in {path}")
        except Error as error:
            screen.line(f"The weights so far could not be kept: {error}")
