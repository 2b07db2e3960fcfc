"""Takes a run that collapses back to its last good weights, and on at a lower rate."""

from ..data.columns import Notify
from ..data.source import Source
from ..errors import DivergedError
from ..kernels.arrays import Array
from .learner import Learner
from .probe import Probe
from .progress import Fallback

_CHECKS, _FEWEST_STEPS_BETWEEN = 20, 12
_SUSPICIOUS_RISE = 1.3
# Of the way from the best loss to that of guessing. At the end, the rate has no noise to excuse.
_LOST, _LOST_AT_THE_END = 0.35, 0.1
_BACK_OFF = 3


class Guard:
    """Only for a rate that the run has chosen. It changes `fallback`, which checkpoints hold."""

    def __init__(self, learner: Learner, probe: Probe, fallback: Fallback, notify: Notify) -> None:
        self._learner, self._probe, self._fallback, self._notify = learner, probe, fallback, notify

    def step(self, source: Source, rows: Array, rate: float) -> Array:
        try:
            return self._learner.step(source, rows, rate * self._fallback.factor)
        except DivergedError:
            self._fall_back("is not finite")
            return self._learner.step(source, rows, rate * self._fallback.factor)

    def check_if_due(self, done: int, total: int) -> None:
        if done % max(_FEWEST_STEPS_BETWEEN, total // _CHECKS) and done < total:
            return
        learner, batch, fallback = self._learner, self._probe.batch, self._fallback
        loss, best = learner.loss_on(batch), fallback.lowest_loss
        if loss <= best + (_SUSPICIOUS_RISE - 1) * abs(best):
            fallback.weights, fallback.lowest_loss = learner.snapshot(), min(loss, best)
            return
        way = self._probe.loss_of_guessing(learner) - best
        if not loss - best < way * (_LOST if done < total else _LOST_AT_THE_END):
            self._fall_back(f"has risen from {best:.3g} to {loss:.3g}")

    def _fall_back(self, what: str) -> None:
        learner, fallback = self._learner, self._fallback
        learner.restore(fallback.weights)
        learner.forget_moments()
        fallback.factor /= _BACK_OFF
        self._notify(
            f"After step {learner.updates} the loss {what}. The run goes back to its last good "
            f"weights, and on at 1/{round(1 / fallback.factor)} of the chosen rate."
        )
