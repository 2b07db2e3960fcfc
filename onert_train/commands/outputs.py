"""The files that a training run writes."""

import itertools
from pathlib import Path

from ..console.plots import check_plot, write_plot
from ..console.report import write_run_report
from ..console.screen import Screen
from ..errors import Error, SettingsError, WriteError
from ..files import check_writable, write_file
from ..model import Model
from ..training.fit import Run
from ..training.results import History
from ..upstream.checkpoint import serialize_checkpoint
from ..upstream.circle_plus import export_circle, export_circle_plus, require_expressible
from .arguments import Options

_MODELS = ("output", "export_circle", "export_circleplus")
_FILES = (*_MODELS, "export_checkpoint", "report", "plot")


class Outputs:
    def __init__(self, model: Model, options: Options, screen: Screen) -> None:
        self.model, self.options, self.screen = model, options, screen
        self.paths = {name: options[name] for name in _FILES if name in options}

    def check_paths(self) -> None:
        targets = [Path(path).resolve() for path in self.paths.values()]
        others = [Path(path).resolve() for name, path in self.paths.items() if name not in _MODELS]
        if len(set(targets)) < len(targets) or Path(self.model._network.name).resolve() in others:
            raise SettingsError("two of the run's files have the same path, so one would be lost")
        for name, path in self.paths.items():
            if name == "output":
                self.model._check_writable(path)
            elif name == "plot":
                check_plot(Path(path))
            else:
                check_writable(path, len(self.model._network.source.data) * (name != "report"))

    def check_formats(self, run: Run) -> None:
        if "export_circleplus" in self.paths:
            require_expressible(run)
        if "export_checkpoint" in self.paths:
            serialize_checkpoint(run.trainer)

    def export_checkpoint(self, run: Run) -> None:
        if "export_checkpoint" in self.paths:
            write_file(self.paths["export_checkpoint"], serialize_checkpoint(run.trainer))

    def write(self, run: Run, history: History) -> None:
        paths = self.paths
        try:
            if "output" in paths:
                self.model.save(paths["output"])
        except WriteError:
            self.rescue(run, "unsaved", Path.cwd())
            raise
        if "export_circle" in paths:
            write_file(paths["export_circle"], export_circle(self.model._network))
        if "export_circleplus" in paths:
            write_file(paths["export_circleplus"], export_circle_plus(run, history.info.settings))
        self.export_checkpoint(run)
        if "report" in paths:
            shown = (
                "data",
                "inputs",
                "targets",
                "input_mean",
                "input_std",
                "num_classes",
                "dequantize",
                "output",
            )
            extra = {"model": self.model._network.name} | {
                name: self.options.get(name) for name in shown
            }
            write_run_report(Path(paths["report"]), history, extra)
        if "plot" in paths:
            write_plot(Path(paths["plot"]), history.epochs, history.final)
        for path in paths.values():
            self.screen.line(f"Wrote {path}", "green")
        if not paths.keys() & _MODELS:
            self.screen.line("No model was written; give -o FILE to keep it.")

    def rescue(self, run: Run, why: str, folder: Path | None = None) -> None:
        """Keeps what an unfinished run has learned, under a name that replaces nothing."""
        screen, network = Screen(stderr=True), self.model._network
        if run.checkpoints and run.checkpoints.has_saved and not folder:
            screen.line(
                f"The run so far is saved in {run.checkpoints.folder}; the same command continues "
                "it."
            )
            return
        wanted = next((self.paths[name] for name in _MODELS if name in self.paths), None)
        if network.learned is not run.trainer or (run.task.is_synthetic and not wanted):
            return
        base = Path(wanted or Path(network.name).resolve().name)
        suffix = ".zip" if network.package else base.suffix
        names = (f"{base.stem}.{why}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
        paths = ((folder or base.parent) / name for name in names)
        path = next(path for path in paths if not path.exists())
        try:
            self.model.save(path)
            self.export_checkpoint(run)
            screen.line(f"The weights after {run.trainer.optimizer.updates} steps are in {path}")
        except Error as error:
            screen.line(f"The weights so far could not be kept: {error}")
