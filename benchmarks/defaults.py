"""Held-out accuracy of the default recipe against a sweep of fixed rates, on many kinds of model.

The defaults run with three seeds, and all else with one. Each figure is that of the model as
written. The trials' share is the time of all probes and of the guard, over the run's.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from onert_train import DivergedError, Settings
from onert_train.training.guard import Guard
from onert_train.training.learner import Learner
from onert_train.training.probe import Probe

from .models import ROOT
from .pairs import HELD_OUT, PAIRS, Maker, Pair

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
HEAD_RATES = (1e-3, 1e-2)
SEEDS = (0, 1, 2)
TRIALS = (
    (Probe, "__init__"),
    (Probe, "knowledge"),
    (Probe, "turning_rate"),
    (Guard, "check_if_due"),
    (Learner, "check_range"),
)


class Stopwatch:
    seconds = 0.0

    def around(self, function):
        def timed(*arguments):
            started = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds += time.perf_counter() - started

        return timed


def accuracy(pair: Pair, **options) -> float:
    model = pair.model.copy()
    try:
        model.fit(
            pair.training, Settings(**{"epochs": pair.epochs, **options}, num_classes=pair.classes)
        )
    except DivergedError:
        return 0.0
    return model.evaluate(pair.test).accuracy


def by_default(pair: Pair, seed: int) -> tuple[float, float, Settings]:
    """The accuracy, the trials' share of the time, and what they chose."""
    model, watch = pair.model.copy(), Stopwatch()
    with ExitStack() as patches:
        for owner, name in TRIALS:
            patches.enter_context(patch.object(owner, name, watch.around(getattr(owner, name))))
        started = time.perf_counter()
        history = model.fit(
            pair.training, Settings(epochs=pair.epochs, seed=seed, num_classes=pair.classes)
        )
        share = watch.seconds / (time.perf_counter() - started)
    return model.evaluate(pair.test).accuracy, share, history.info.settings


def row(title: str, pair: Pair) -> str:
    start = accuracy(pair, epochs=0)
    head = max(accuracy(pair, train_last=1, learning_rate=rate) for rate in HEAD_RATES)
    best, rate = max((accuracy(pair, learning_rate=rate), rate) for rate in RATES)
    scores, shares, _ = zip(*(by_default(pair, seed) for seed in SEEDS), strict=True)
    return (
        f"| {title} | {start:.1%} | {head:.1%} | {best:.1%} at {rate:g} | "
        f"{min(scores):.1%} to {max(scores):.1%} | {max(shares):.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", help=f"of {', '.join(PAIRS)}; all by default")
    parser.add_argument(
        "--shared", type=Path, default=ROOT.parent / "shared", help="models and data"
    )
    arguments = parser.parse_args()
    for is_held_out in False, True:
        names = [name for name in arguments.pairs or PAIRS if (name in HELD_OUT) == is_held_out]
        title = "Kept out of the tuning" if is_held_out else "Model and data"
        if names:
            print(f"\n| {title} | Start | Head only | Best fixed rate | Defaults | Trials |")
            print("|---|--:|--:|--:|--:|--:|")
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                pair = PAIRS[name](Maker(arguments.shared, Path(folder)))
                print(row(PAIRS[name].__doc__, pair), flush=True)


if __name__ == "__main__":
    main()
