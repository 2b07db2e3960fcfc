"""`Callback`, the extension point for whatever happens between training steps."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from ..results import Epoch, History
from ..run import Run
from ..snapshot import Snapshot


class StepResult(NamedTuple):
    """A finished update."""

    number: int  # Counted from 1 over all epochs.
    total: int  # The number of steps in all epochs.
    loss: float  # Of its batch, before the update.


class CallbackState(NamedTuple):
    """What a checkpoint stores for one callback."""

    weights: Snapshot | None = None
    values: Mapping[str, float] | None = None


class Callback:
    """Takes part in a run. Subclasses override the methods that they need.

    A callback that must survive a restart also sets `name`, and implements `state_dict` and
    `load_state_dict`. Library users subclass `Observer`, which sees a run but cannot change it.
    """

    name: ClassVar[str] = ""  # The key of its state in a checkpoint.

    def on_setup(self, run: Run) -> None:
        """Called once the run is planned and its data is checked, before the model first runs."""

    def on_start(self, run: Run) -> None:
        """Called before the first step, once the learning rate is chosen or restored."""

    def on_step_end(self, run: Run, step: StepResult) -> None:
        """Called after each update."""

    def on_epoch_end(self, run: Run, epoch: Epoch) -> None:
        """Called after each epoch and its validation."""

    def on_end(self, run: Run, history: History) -> None:
        """Called once the final weights are chosen and evaluated."""

    def on_divergence(self, run: Run) -> bool:
        """Called if a step's loss or gradient is not finite. Return True to repeat the step."""
        return False

    def on_interrupt(self, run: Run, error: BaseException) -> None:
        """Called if an error or a request to stop ends the epochs. The weights are consistent."""

    def state_dict(self) -> CallbackState | None:
        """Return what a checkpoint should store for this callback, if anything."""
        return None

    def load_state_dict(self, state: CallbackState) -> None:
        """Restore what `state_dict` returned. It is called before `on_start`."""
