"""`UpstreamView`: prints a run in the format of upstream, ONE's `onert_train`."""

from ..state import ModelState
from ..training.results import Epoch, RunInfo
from ..upstream import log_format
from .progress_view import ProgressView
from .screen import Screen


class UpstreamView(ProgressView):
    """Prints upstream's lines to standard output, where scripts may parse them.

    Messages and the progress bar go to `screen`, which here is standard error.
    """

    _info: RunInfo  # Set by `on_start`.

    def __init__(
        self, stdout: Screen, state: ModelState, num_trainable_ops: int, shows_accuracy: bool
    ) -> None:
        super().__init__(Screen(stderr=True, quiet=stdout.console.quiet, ignore_write_errors=True))
        self.stdout = stdout
        self._state = state
        self._num_trainable_ops = num_trainable_ops
        self._shows_accuracy = shows_accuracy

    def on_start(self, info: RunInfo) -> None:
        self._info = info
        self.stdout.lines(log_format.format_header(self._state, info, self._num_trainable_ops))

    def on_epoch(self, epoch: Epoch) -> None:
        self.close()  # The bar is on another stream, and would overwrite this line.
        self.stdout.lines([log_format.format_epoch(epoch, self._info, self._shows_accuracy)])
