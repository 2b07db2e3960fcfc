"""Writing a model changes only what training changed. LiteRT's bindings read the files back."""

import io
import zipfile

import numpy as np
import pytest

from onert_train import Data, ModelError, Settings, load
from onert_train.circle import editor
from onert_train.circle.flatbuffer import parse, serialize
from onert_train.circle.schema import MODEL_SPEC, ModelField, SubgraphField
from tests.circle.helpers import X, Y, append_text_files, pack, tflite, train_to_bytes, unpack
from tests.support import assert_close, blobs, cnn, constants, mlp, run_litert, run_onert

UNKNOWN_SLOT = 15


def to_builtins(value):
    """Return an object of the bindings as nested dicts and lists, for comparison."""
    if hasattr(value, "__dict__"):
        return {name: to_builtins(member) for name, member in vars(value).items()}
    if isinstance(value, list | np.ndarray):
        return [to_builtins(element) for element in value]
    return value


def make_model_with_extras():
    """Return a `ModelT` with a signature, metadata, and fields that circle's schema lacks."""
    model = unpack(mlp().to_bytes())
    model.description = "described"
    model.buffers.append(tflite.BufferT(data=np.frombuffer(b"hello", np.uint8)))
    model.metadata = [tflite.MetadataT(name="note", buffer=len(model.buffers) - 1)]
    inputs = [tflite.TensorMapT("features", 0)]
    outputs = [tflite.TensorMapT("scores", 7)]
    model.signatureDefs = [tflite.SignatureDefT(inputs, outputs, signatureKey="serve")]
    model.subgraphs[0].debugMetadataIndex = 8
    model.subgraphs[0].operators[0].debugMetadataIndex = 12
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 6]
    model.externalBufferGroups = [tflite.ExternalBufferGroupT(name="group")]
    return model


def test_without_a_training_step_the_bytes_are_unchanged(load_bytes):
    content = append_text_files(pack(make_model_with_extras()), labels="a\nb\nc\n")
    model = load_bytes(content)
    assert model.to_bytes() == content
    model.fit(Data(X, Y), Settings(epochs=0))
    assert model.to_bytes() == content


def test_training_changes_only_the_bytes_of_the_weights(load_bytes):
    content = append_text_files(pack(make_model_with_extras()), labels="a\nb\nc\n")
    model = load_bytes(content)
    before = constants(model)
    written = train_to_bytes(model)
    expected = content
    for index, values in constants(model).items():
        expected = expected.replace(before[index].tobytes(), values.tobytes())
    assert written == expected != content


def test_a_shared_buffer_is_split_and_everything_else_survives_the_rewrite(load_bytes):
    source = make_model_with_extras()
    tensors = source.subgraphs[0].tensors
    source.buffers[tensors[2].buffer].data = np.zeros(32, np.uint8)
    tensors.append(tflite.TensorT(shape=[8], buffer=tensors[2].buffer, name="unused"))
    written = train_to_bytes(load_bytes(append_text_files(pack(source), notes="kept")))
    assert zipfile.ZipFile(io.BytesIO(written)).read("notes.txt") == b"kept"
    result = unpack(written)
    source = unpack(pack(source))
    bias, unused = (result.buffers[result.subgraphs[0].tensors[i].buffer].data for i in (2, 8))
    assert bias.any() and not unused.any()
    assert result.buffers[result.metadata[0].buffer].data.tobytes() == b"hello"
    result.subgraphs[0].tensors[2].buffer = source.subgraphs[0].tensors[2].buffer
    result.buffers = source.buffers
    assert to_builtins(result) == to_builtins(source)
    assert_close(load_bytes(written).predict(X)[0], run_litert(written, [X])[0][:, 0])


def get_first_tensor(root):
    return root.tables(ModelField.SUBGRAPHS)[0].tables(SubgraphField.TENSORS)[0]


def make_file_with_unknown_field(value):
    root = parse(mlp().to_bytes(), MODEL_SPEC)
    get_first_tensor(root).set(UNKNOWN_SLOT, "I", value)
    return b"".join(serialize(root, b"TFL3"))


def test_an_unknown_scalar_field_survives_a_rewrite(load_bytes):
    model = load_bytes(make_file_with_unknown_field(77777))
    model.replace_head(4)
    tensor = get_first_tensor(parse(train_to_bytes(model), MODEL_SPEC))
    assert tensor.get(UNKNOWN_SLOT, "I") == 77777


def test_an_unknown_field_that_may_be_a_pointer_allows_a_patch_but_no_rewrite(load_bytes):
    content = make_file_with_unknown_field(8)
    model = load_bytes(content)
    assert len(train_to_bytes(model)) == len(content)
    model.replace_head(4)
    with pytest.raises(ModelError, match="field 15 of a Tensor table comes from a newer schema"):
        train_to_bytes(model)


def test_buffers_after_the_flatbuffer_are_read_and_written(load_bytes, monkeypatch):
    inline = mlp()
    with monkeypatch.context() as patch:
        patch.setattr(editor, "_MAX_INLINE_BYTES", 10)
        content = mlp().to_bytes()
    assert all(buffer.offset > 1 and buffer.data is None for buffer in unpack(content).buffers[1:])
    model = load_bytes(content)
    assert len(train_to_bytes(model)) == len(content)
    train_to_bytes(inline)
    assert_close(inline.predict(X)[0], run_litert(model.to_bytes(), [X])[0][:, 0])
    model.replace_head(5)
    written = train_to_bytes(model)
    assert all(buffer.offset > 1 for buffer in unpack(written).buffers[1:])
    assert_close(model.predict(X)[0], run_litert(written, [X])[0][:, 0])


def test_onert_runs_a_trained_circle_file(tmp_path):
    model = cnn(format="circle")
    x, y = blobs(16, (12, 12, 3))
    model.fit(Data(x, y), Settings(learning_rate=0.01, batch_size=8))
    model.save(tmp_path / "m.circle")
    assert_close(model.predict(x)[0], run_onert(tmp_path / "m.circle", [x])[0][:, 0])


def test_saving_or_reloading_between_two_runs_changes_nothing(tmp_path):
    saved = mlp()
    train_to_bytes(saved)
    saved.save(tmp_path / "m.tflite")
    unsaved = mlp()
    train_to_bytes(unsaved)
    reloaded = load(tmp_path / "m.tflite")
    assert train_to_bytes(saved) == train_to_bytes(unsaved) == train_to_bytes(reloaded)
