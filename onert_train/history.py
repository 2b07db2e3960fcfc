"""`History`, the public result of `fit`, which can be saved and plotted."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from .console.report import format_report, make_run_report
from .files import PathLike, write_file
from .messages import Notifier
from .training import results


@dataclass(frozen=True, kw_only=True)
class History(results.History):
    """The result of `fit`: the epochs, the model's metrics before and after, and the settings."""

    def to_dict(self) -> dict[str, Any]:
        """Return the history as plain values, with the keys of `--report`."""
        return make_run_report(self, {})

    def to_json(self, path: PathLike | None = None) -> str:
        """Return `to_dict()` as JSON, and write that to `path` if one is given."""
        text = format_report(self.to_dict())
        if path is not None:
            write_file(path, [text.encode()])
        return text

    def plot(self, path: PathLike) -> None:
        """Write the learning curves and any confusion matrix as a .png or .svg file."""
        from .console.plots import check_plot_path, write_plot  # It imports rich, which is slow.

        check_plot_path(Path(path))
        notifier = Notifier(results.Observer().on_note)
        write_plot(Path(path), notifier, history=self, evaluation=self.final or self.after)


def publish_history(history: results.History) -> History:
    return History(**{field.name: getattr(history, field.name) for field in fields(history)})
