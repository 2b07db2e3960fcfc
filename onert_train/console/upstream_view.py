"""A run in upstream's words. Anything of our own goes to standard error."""

from ..state import ModelState
from ..training.results import Epoch, RunInfo
from ..upstream import text
from .run_view import ProgressView
from .screen import Screen


class UpstreamView(ProgressView):
    def __init__(
        self, screen: Screen, state: ModelState, trainable_ops: int, accuracy: bool
    ) -> None:
        super().__init__(Screen(stderr=True, quiet=screen.console.quiet, expendable=True))
        self.output, self.state = screen, state
        self.trainable_ops, self.accuracy = trainable_ops, accuracy

    def on_start(self, info: RunInfo) -> None:
        self.info = info
        self.output.lines(text.opening(self.state, info, self.trainable_ops))

    def on_epoch(self, epoch: Epoch) -> None:
        self.close()  # The bar is on another stream, so it must make way.
        self.output.lines([text.epoch_line(epoch, self.info, self.accuracy)])
