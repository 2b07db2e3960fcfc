"""A run limits BLAS's threads only while it lasts."""

import threading

from threadpoolctl import threadpool_info, threadpool_limits

from onert_train import Data, Observer, Settings
from tests.support import blobs, mlp


def test_overlapping_runs_restore_the_thread_count():
    second_has_started = threading.Event()
    first_has_finished = threading.Event()

    class WaitsForFirstRun(Observer):
        def on_step(self, step, loss):
            second_has_started.set()
            first_has_finished.wait(60)

    class StartsSecondRun(Observer):
        def on_step(self, step, loss):
            if step == 1:
                second_run.start()
                second_has_started.wait(60)

    data = Data(*blobs())
    settings = Settings(learning_rate=0.01)
    second_run = threading.Thread(target=mlp().fit, args=(data, settings, WaitsForFirstRun()))
    with threadpool_limits(2, "blas"):
        mlp().fit(data, settings, StartsSecondRun())
        first_has_finished.set()
        second_run.join()
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        assert {pool["num_threads"] for pool in pools} == {2}
