"""Held-out accuracy of the automatic recipe, against a sweep of fixed learning rates.

The automatic recipe runs with three seeds, and everything else with one. Each accuracy is that of
the exported model. "Overhead" is the share of the run's time that goes into choosing the learning
rate and checking for divergence.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from onert_train import DivergedError, Settings
from onert_train.training.auto_recipe.lr_finder import LRFinder
from onert_train.training.auto_recipe.rollback import DivergenceRollback

from .common import add_shared_option, describe_processor
from .workloads import HELD_OUT_WORKLOADS, WORKLOAD_TITLES, Workload, WorkloadBuilder

LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
HEAD_LEARNING_RATES = (1e-3, 1e-2)
SEEDS = (0, 1, 2)
OVERHEAD_METHODS = (
    (LRFinder, LRFinder.__init__),
    (LRFinder, LRFinder.measure_skill),
    (LRFinder, LRFinder.find_max_stable_lr),
    (DivergenceRollback, DivergenceRollback.on_step_end),
    (LRFinder, LRFinder.measure_gradient),
)


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    seconds = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self.seconds += time.perf_counter() - start

        return timed


def measure_accuracy(workload: Workload, **options: Any) -> float:
    """Train a copy of the model and return its test accuracy, or 0 if the run diverges."""
    model = workload.model.copy()
    options.setdefault("epochs", workload.epochs)
    try:
        model.fit(workload.training, Settings(num_classes=workload.num_classes, **options))
    except DivergedError:
        return 0.0
    return model.evaluate(workload.test).accuracy


def measure_auto_recipe(workload: Workload, seed: int) -> tuple[float, float]:
    """Return the test accuracy with the automatic recipe, and the overhead's share of the time."""
    model = workload.model.copy()
    settings = Settings(epochs=workload.epochs, seed=seed, num_classes=workload.num_classes)
    stopwatch = Stopwatch()
    with ExitStack() as patches:
        for owner, method in OVERHEAD_METHODS:
            patches.enter_context(patch.object(owner, method.__name__, stopwatch.wrap(method)))
        start = time.perf_counter()
        model.fit(workload.training, settings)
        overhead = stopwatch.seconds / (time.perf_counter() - start)
    return model.evaluate(workload.test).accuracy, overhead


def measure_table_row(title: str, workload: Workload) -> str:
    untrained = measure_accuracy(workload, epochs=0)
    head_only = max(
        measure_accuracy(workload, train_last=1, learning_rate=lr) for lr in HEAD_LEARNING_RATES
    )
    best, best_lr = max((measure_accuracy(workload, learning_rate=lr), lr) for lr in LEARNING_RATES)
    accuracies, overheads = zip(*(measure_auto_recipe(workload, s) for s in SEEDS), strict=True)
    return (
        f"| {title} | {untrained:.1%} | {head_only:.1%} | {best:.1%} at {best_lr:g} | "
        f"{min(accuracies):.1%} to {max(accuracies):.1%} | {max(overheads):.0%} |"
    )


def print_table(heading: str, names: list[str], shared: Path) -> None:
    if not names:
        return
    print(f"\n| {heading} | Start | Head only | Best fixed rate | Defaults | Overhead |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            workload = getattr(WorkloadBuilder(shared, Path(folder)), name)()
            print(measure_table_row(WORKLOAD_TITLES[name], workload), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOAD_TITLES)} (all)")
    add_shared_option(parser)
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOAD_TITLES)
    tuned_on = [name for name in names if name not in HELD_OUT_WORKLOADS]
    held_out = [name for name in names if name in HELD_OUT_WORKLOADS]
    print(describe_processor())
    print_table("Model and data", tuned_on, arguments.shared)
    print_table("Kept out of the tuning", held_out, arguments.shared)


if __name__ == "__main__":
    main()
