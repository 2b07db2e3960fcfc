"""The `Callback` protocol: the order of the calls, and state in checkpoints."""

from dataclasses import replace

import pytest

from onert_train import Data, Observer, Settings
from onert_train.training.callbacks.base import Callback, CallbackState
from onert_train.training.fit import RunExtensions
from onert_train.training.live_model import LiveModel
from tests.support import Recorder, blobs, mlp, state_of

TWO_EPOCHS_OF_TWO_STEPS = Settings(epochs=2, batch_size=30, learning_rate=0.01)
FIRST_EPOCH = ["step 1/4", "step 2/4", "epoch 1"]
SECOND_EPOCH = ["step 3/4", "step 4/4", "epoch 2"]


def fit_with(callback, settings=TWO_EPOCHS_OF_TWO_STEPS, observer=None):
    model = LiveModel(state_of(mlp()))
    extensions = RunExtensions(callbacks=[callback])
    return model.fit(Data(*blobs()), settings, observer or Observer(), extensions)


def stop_after_step(number):
    """Return an observer that stops the run. The step that sees the request is still completed."""
    return Recorder(stop_after=number - 1)


class CallRecorder(Callback):
    def __init__(self):
        self.calls = []

    def on_setup(self, run):
        self.calls.append("setup")

    def on_start(self, run):
        self.calls.append("start")

    def on_step_end(self, run, step):
        self.calls.append(f"step {step.number}/{step.total}")

    def on_epoch_end(self, run, epoch):
        self.calls.append(f"epoch {epoch.epoch}")

    def on_interrupt(self, run, error):
        self.calls.append("interrupt")

    def on_end(self, run, history):
        self.calls.append("end")


class FirstStepKeeper(CallRecorder):
    """A callback with state: the weights after the first step, and the sum of all losses."""

    name = "first_step"

    def __init__(self):
        super().__init__()
        self.weights = None
        self.loss_sum = 0.0

    def on_step_end(self, run, step):
        super().on_step_end(run, step)
        self.loss_sum += step.loss
        if step.number == 1:
            self.weights = run.trainer.snapshot()

    def state_dict(self):
        if self.weights is None:
            return None
        return CallbackState(self.weights, {"loss_sum": self.loss_sum})

    def load_state_dict(self, state):
        self.calls.append("load")
        self.weights = state.weights
        self.loss_sum = state.values["loss_sum"]


def test_the_order_of_calls_in_a_complete_run():
    callback = CallRecorder()
    fit_with(callback)
    assert callback.calls == ["setup", "start", *FIRST_EPOCH, *SECOND_EPOCH, "end"]


def test_a_stopped_run_calls_on_interrupt_instead_of_on_end():
    callback = CallRecorder()
    with pytest.raises(KeyboardInterrupt):
        fit_with(callback, observer=stop_after_step(3))
    assert callback.calls == ["setup", "start", *FIRST_EPOCH, "step 3/4", "interrupt"]


def test_a_callback_can_make_the_current_epoch_the_last():
    class FinishEarly(Callback):
        def on_epoch_end(self, run, epoch):
            run.should_finish = True

    assert len(fit_with(FinishEarly()).epochs) == 1


def test_a_callbacks_state_survives_a_checkpoint_and_is_loaded_before_on_start(tmp_path):
    uninterrupted = FirstStepKeeper()
    fit_with(uninterrupted)
    settings = replace(TWO_EPOCHS_OF_TWO_STEPS, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit_with(FirstStepKeeper(), settings, stop_after_step(3))

    resumed = FirstStepKeeper()
    fit_with(resumed, settings)
    assert resumed.calls == ["setup", "load", "start", "step 4/4", "epoch 2", "end"]
    assert resumed.loss_sum == uninterrupted.loss_sum
    assert b"".join(resumed.weights.read_chunks()) == b"".join(uninterrupted.weights.read_chunks())


def test_a_callbacks_state_needs_no_weights_and_cannot_clash_with_the_header(tmp_path):
    class StepCounter(Callback):
        name = "progress"
        count = 0

        def on_step_end(self, run, step):
            self.count += 1

        def state_dict(self):
            return CallbackState(values={"count": self.count})

        def load_state_dict(self, state):
            self.count = state.values["count"]

    settings = replace(TWO_EPOCHS_OF_TWO_STEPS, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit_with(StepCounter(), settings, stop_after_step(3))
    resumed = StepCounter()
    fit_with(resumed, settings)
    assert resumed.count == 4
