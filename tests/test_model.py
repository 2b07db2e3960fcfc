"""The model as a Python object."""

import copy
import gc
import io
import json
import pickle
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import onert_train
from onert_train import (
    Data,
    DataError,
    GraphBuilder,
    ModelError,
    Observer,
    Settings,
    SettingsError,
    load,
)
from onert_train.training.learner import Learner
from tests.graph import test_quantized
from tests.support import Recorder, assert_close, blobs, changed, cnn, constants, mlp, run_litert

QUICK = Settings(epochs=2, batch_size=8, learning_rate=0.01)
PICTURES = test_quantized.X[:24], test_quantized.Y[:24]


def test_bytes_in_and_out():
    content = mlp().to_bytes()
    mutable = bytearray(content)
    models = [load(given) for given in (content, mutable, memoryview(content), io.BytesIO(content))]
    mutable[:] = bytes(len(mutable))
    assert [model.to_bytes() for model in models] == [content] * 4
    with pytest.raises(ModelError, match="open it with 'rb'"):
        load(io.StringIO("model"))


@pytest.mark.parametrize("kind", test_quantized.KINDS)
@pytest.mark.parametrize(
    "twin_of", [lambda m: m.copy(), copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_twin_is_the_same_model_and_goes_its_own_way(kind, twin_of):
    model = test_quantized.build(kind)
    model.replace_head(5)
    model.fit(Data(*PICTURES), QUICK)
    twin, before = twin_of(model), model.to_bytes()
    twin.fit(Data(*PICTURES), QUICK)
    assert model.to_bytes() == before != twin.to_bytes()
    model.fit(Data(*PICTURES), QUICK)
    assert model.to_bytes() == twin.to_bytes()


def test_a_pickle_of_format_1_still_opens():
    """An int8 model with a new head, trained, beside the file that it wrote."""
    stored = Path(__file__).with_name("pickle1")
    model = pickle.loads((stored / "model.pickle").read_bytes())
    assert not changed(constants(load(stored / "model.tflite")), load(model.to_bytes()))
    assert model.labels == ["a", "b", "c", "d"]


def test_inputs_and_outputs_are_as_the_file_declares_them():
    model = test_quantized.build("int8")
    (x,), (y,) = model.inputs, model.outputs
    assert (x.shape, x.dtype, y.shape) == ((1, 6, 6, 2), np.int8, (1, 4))
    assert y.quantization == (1 / 256, -128)
    assert (mlp().inputs[0].name, mlp().inputs[0].quantization, mlp().labels) == ("x", None, [])


@pytest.mark.parametrize("kind", test_quantized.KINDS)
def test_weights_carry_a_model_over_to_another(kind):
    trained, other = test_quantized.build(kind), test_quantized.build(kind)
    trained.fit(Data(*PICTURES), replace(QUICK, learning_rate=1e-3, freeze="FullyConnected"))
    weights = trained.weights()
    other.set_weights(weights)
    assert_close(other.weights(), weights, 0)
    for values in weights.values():
        assert values.dtype == np.float32
        values.fill(0)
    ours, theirs = (run_litert(model.to_bytes(), [PICTURES[0]]) for model in (other, trained))
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize("wrong", [np.zeros(7), np.full(3, np.nan), ["a", "b", "c"]])
def test_weights_that_do_not_fit_change_nothing(wrong):
    model = mlp()
    before, (first, *_, last) = model.to_bytes(), model.weights()
    with pytest.raises(DataError, match=last):
        model.set_weights({first: 2 * model.weights()[first], last: wrong})
    assert model.to_bytes() == before


def test_a_trained_model_holds_neither_learner_nor_data():
    model, x = test_quantized.build("int8"), PICTURES[0].copy()
    watched = weakref.ref(x)
    model.fit(Data(x, PICTURES[1]), QUICK)
    model.stepper().step(x, PICTURES[1])
    del x
    gc.collect()
    assert watched() is None
    assert not any(
        o._state.file is model._state.file for o in gc.get_objects() if type(o) is Learner
    )


def test_samples_on_request_train_as_arrays_do():
    x, y = blobs()
    listed, plain = mlp(), mlp()
    settings = replace(QUICK, validation_split=0.2)
    listed.fit(Data.from_samples(list(zip(x, y.tolist(), strict=True))), settings)
    plain.fit(Data(x, y), settings)
    assert listed.to_bytes() == plain.to_bytes()


def test_a_random_sample_keeps_its_input_and_target_together():
    class Noise:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            x = np.random.default_rng().standard_normal((1, 6)).astype(np.float32)
            return {"x": x[0]}, model.predict(x)[0][0]

    model = mlp(ending=None)
    history = model.copy().fit(Data.from_samples(Noise()), replace(QUICK, learning_rate=0))
    assert max(epoch.loss for epoch in history.epochs) < 1e-10


def test_a_sample_of_another_shape_is_named():
    with pytest.raises(DataError, match=r"sample 1 is float64 \[5\]"):
        mlp().fit(Data.from_samples([(np.zeros(6), 0), (np.zeros(5), 1)]))


def test_steps_reach_the_observer_and_the_log_once_across_a_resume(tmp_path):
    class Steps(Recorder):
        def on_step(self, step, loss):
            seen.append({"format": 1, "event": "step", "step": step, "loss": loss})

    seen, log = [], tmp_path / "log.jsonl"
    settings = replace(QUICK, log=log, checkpoint_dir=str(tmp_path / "saved"))
    with pytest.raises(KeyboardInterrupt):
        mlp().fit(Data(*blobs(24)), settings, Steps(stop_after=3))
    history = mlp().fit(Data(*blobs(24)), settings, Steps())
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [line for line in lines if line["event"] == "step"] == seen
    assert [line["step"] for line in seen] == [1, 2, 3, 4, 5, 6]
    assert [lines[3]["loss"], lines[7]["loss"]] == [epoch.loss for epoch in history.epochs]
    assert_close(np.mean([line["loss"] for line in seen[:3]]), history.epochs[0].loss)


@pytest.mark.parametrize("ignored", [{"keep_best": True}, {"validation_split": 0.1}, {"log": "l"}])
def test_a_stepper_refuses_what_it_would_ignore(ignored):
    with pytest.raises(SettingsError, match=next(iter(ignored))):
        mlp().stepper(Settings(**ignored))


def test_a_stepper_delivers_its_notes():
    notes = Recorder()
    mlp().stepper(observer=notes).step(blobs(3)[0], np.array(["a", "b", "c"]))
    assert notes.said("Classes: 0 a, 1 b, 2 c")


def test_the_runs_settings_leave_nothing_open():
    data, chosen, repeated, notes = Data(*blobs(40, (12, 12, 3))), cnn(), cnn(), Recorder()
    settings = chosen.fit(data, Settings(batch_size=8), Observer()).info.settings
    absent = {
        "num_classes",
        "clip_norm",
        "loss_weight",
        "ignore_label",
        "class_weights",
        "train_last",
        "log",
    }
    absent |= {"lora_rank", "early_stop", "checkpoint_dir", "memory_budget", "signature"}
    absent |= {"teacher", "quantize"}
    assert {name for name, value in vars(settings).items() if value is None} <= absent
    assert settings.backend != "auto"
    repeated.fit(data, settings, notes)
    assert repeated.to_bytes() == chosen.to_bytes()
    assert not notes.said("Chosen")


def test_the_builder_names_an_unknown_option_before_what_follows_from_it():
    b = GraphBuilder()
    x = b.input((1, 3, 2))
    with pytest.raises(ModelError, match=r"no option adj_y.*adjoint_rhs"):
        b.op("BATCH_MATMUL", x, x, adj_y=True)


def test_the_progress_bar_updates_one_display_in_a_notebook(monkeypatch, capsys):
    shown, bar = [], onert_train.ProgressBar()
    mlp().fit(Data(*blobs()), Settings(epochs=2, validation_split=0.2), bar)
    assert "Epoch 2: loss" in (out := capsys.readouterr().out) and "validation accuracy" in out

    def display(html, display_id):
        return shown.append(html) or SimpleNamespace(update=shown.append)

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display, HTML=str))
    bar._view.screen.console.is_jupyter = True
    for done in range(1, 101):
        bar.on_progress("<b>", done, 100)
    assert len(shown) < 10 and shown[-1].startswith('&lt;b&gt; <progress value="100" max="100">')
