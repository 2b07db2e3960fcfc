"""`load` and `Model`: bytes, copies, pickles, weights and saving."""

import copy
import gc
import io
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, Model, ModelError, Settings, load
from onert_train.files import temporary_beside
from onert_train.training.trainer import Trainer
from tests.support import ROOT, assert_close, changed, constants, mlp, run_litert, state_of
from tests.transforms import quantized_models

SHORT_RUN = Settings(epochs=2, batch_size=8, learning_rate=0.01)
IMAGES = quantized_models.X[:24]
LABELS = quantized_models.Y[:24]


def test_load_takes_bytes_buffers_and_binary_files_and_copies_them():
    content = mlp().to_bytes()
    mutable = bytearray(content)
    sources = content, mutable, memoryview(content), io.BytesIO(content)
    models = [load(source) for source in sources]
    mutable[:] = bytes(len(mutable))
    assert [model.to_bytes() for model in models] == [content] * 4
    with pytest.raises(ModelError, match="open it with 'rb'"):
        load(io.StringIO("model"))


@pytest.mark.parametrize("kind", quantized_models.KINDS)
@pytest.mark.parametrize(
    "make_copy", [Model.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_trains_like_the_original_and_independently_of_it(kind, make_copy):
    model = quantized_models.build_classifier(kind)
    model.replace_head(5)
    model.fit(Data(IMAGES, LABELS), SHORT_RUN)
    duplicate = make_copy(model)
    before = model.to_bytes()
    duplicate.fit(Data(IMAGES, LABELS), SHORT_RUN)
    assert model.to_bytes() == before != duplicate.to_bytes()
    model.fit(Data(IMAGES, LABELS), SHORT_RUN)
    assert model.to_bytes() == duplicate.to_bytes()


def test_a_pickle_of_format_1_still_opens():
    """The pickle holds a trained int8 model with a new head; model.tflite is what it saved."""
    stored = ROOT / "tests/stored/pickle1"
    model = pickle.loads((stored / "model.pickle").read_bytes())
    assert not changed(constants(load(stored / "model.tflite")), load(model.to_bytes()))
    assert model.labels == ["a", "b", "c", "d"]


def test_inputs_and_outputs_are_as_the_file_declares_them():
    model = quantized_models.build_classifier("int8")
    (x,) = model.inputs
    (y,) = model.outputs
    assert (x.shape, x.dtype, y.shape) == ((1, 6, 6, 2), np.int8, (1, 4))
    assert y.quantization == (1 / 256, -128)
    assert (mlp().inputs[0].name, mlp().inputs[0].quantization, mlp().labels) == ("x", None, [])


@pytest.mark.parametrize("kind", quantized_models.KINDS)
def test_set_weights_copies_trained_weights_to_another_model(kind):
    trained = quantized_models.build_classifier(kind)
    other = quantized_models.build_classifier(kind)
    trained.fit(
        Data(IMAGES, LABELS), replace(SHORT_RUN, learning_rate=1e-3, freeze="FullyConnected")
    )
    weights = trained.weights()
    other.set_weights(weights)
    assert_close(other.weights(), weights, 0)
    for values in weights.values():
        assert values.dtype == np.float32
        values.fill(0)  # Neither model may share these arrays.
    assert_close(
        run_litert(other.to_bytes(), [IMAGES]), run_litert(trained.to_bytes(), [IMAGES]), 0
    )


@pytest.mark.parametrize("invalid", [np.zeros(7), np.full(3, np.nan), ["a", "b", "c"]])
def test_set_weights_changes_nothing_if_one_array_is_invalid(invalid):
    model = mlp()
    before = model.to_bytes()
    first, *_, last = model.weights()
    with pytest.raises(DataError, match=last):
        model.set_weights({first: 2 * model.weights()[first], last: invalid})
    assert model.to_bytes() == before


def test_a_trained_model_keeps_no_reference_to_the_trainer_or_the_data():
    model = quantized_models.build_classifier("int8")
    x = IMAGES.copy()
    x_reference = weakref.ref(x)
    model.fit(Data(x, LABELS), SHORT_RUN)
    model.stepper().step(x, LABELS)
    del x
    gc.collect()
    assert x_reference() is None
    trainers = [value for value in gc.get_objects() if type(value) is Trainer]
    assert not any(trainer.setup.state.file is state_of(model).file for trainer in trainers)


@pytest.mark.parametrize("name", ["out.tflite", "package/"])
def test_save_removes_the_temporary_file_of_a_killed_write_but_not_one_in_use(tmp_path, name):
    leftover = tmp_path / f".{name.rstrip('/')}.0123abcd.partial"
    if name.endswith("/"):
        leftover.mkdir()
    else:
        leftover.write_text("half a model")
    with temporary_beside(tmp_path / name) as in_use:
        mlp().save(f"{tmp_path}/{name}")
        assert in_use.exists()
    assert [path.name for path in tmp_path.iterdir()] == [name.rstrip("/")]
