"""Reading and writing. The files here are made and read back with LiteRT's own schema bindings."""

import io
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest

from onert_train import Data, ModelError, Settings, load
from onert_train.circle import schema, writer
from onert_train.circle.tree import Table, Vector, parse, serialize
from onert_train.edits.export import serialized
from onert_train.model import state_of
from tests.support import (
    Recorder,
    assert_close,
    blobs,
    cnn,
    constants,
    mlp,
    require,
    run_litert,
    run_onert,
)

tflite = require("ai_edge_litert.schema_py_generated")
X, Y = blobs()


def unpack(content):
    return tflite.ModelT.InitFromPackedBuf(content, 0)


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def plain(item):
    if hasattr(item, "__dict__"):
        return {name: plain(value) for name, value in vars(item).items()}
    return [plain(value) for value in item] if isinstance(item, list | np.ndarray) else item


@pytest.fixture
def opened(tmp_path):
    def load_bytes(content):
        (tmp_path / "in.tflite").write_bytes(content)
        return load(tmp_path / "in.tflite")

    return load_bytes


def train(model, **settings):
    model.fit(Data(X, Y), Settings(epochs=1, learning_rate=0.01, batch_size=8, **settings))
    return model.to_bytes()


def with_zip(content, **files):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, text in files.items():
            archive.writestr(f"{name}.txt", text)
    return stream.getvalue()


def decorated():
    """With a signature, metadata, and fields that circle's schema lacks."""
    model = unpack(mlp().to_bytes())
    model.description = "described"
    model.buffers.append(tflite.BufferT(data=np.frombuffer(b"hello", np.uint8)))
    model.metadata = [tflite.MetadataT(name="note", buffer=len(model.buffers) - 1)]
    ports = [tflite.TensorMapT("features", 0)], [tflite.TensorMapT("scores", 7)]
    model.signatureDefs = [tflite.SignatureDefT(*ports, signatureKey="serve")]
    model.subgraphs[0].debugMetadataIndex = 8
    model.subgraphs[0].operators[0].debugMetadataIndex = 12
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 6]
    model.externalBufferGroups = [tflite.ExternalBufferGroupT(name="group")]
    return model


def test_without_a_step_the_bytes_are_the_same(opened):
    content = with_zip(pack(decorated()), labels="a\nb\nc\n")
    model = opened(content)
    assert model.to_bytes() == content
    model.fit(Data(X, Y), Settings(epochs=0))
    assert model.to_bytes() == content


def test_training_changes_the_weights_bytes_and_no_others(opened):
    content = with_zip(pack(decorated()), labels="a\nb\nc\n")
    model = opened(content)
    before, expected = constants(model), content
    written = train(model)
    for index, values in constants(model).items():
        expected = expected.replace(before[index].tobytes(), values.tobytes())
    assert written == expected != content


def test_two_tensors_on_one_buffer_train_apart_and_all_else_survives(opened):
    source = decorated()
    tensors = source.subgraphs[0].tensors
    source.buffers[tensors[2].buffer].data = np.zeros(32, np.uint8)
    tensors.append(tflite.TensorT(shape=[8], buffer=tensors[2].buffer, name="twin"))
    written = train(opened(with_zip(pack(source), notes="kept")))
    assert zipfile.ZipFile(io.BytesIO(written)).read("notes.txt") == b"kept"
    result, source = unpack(written), unpack(pack(source))
    bias, twin = (result.buffers[result.subgraphs[0].tensors[i].buffer].data for i in (2, 8))
    assert bias.any() and not twin.any()
    assert result.buffers[result.metadata[0].buffer].data.tobytes() == b"hello"
    result.subgraphs[0].tensors[2].buffer = source.subgraphs[0].tensors[2].buffer
    result.buffers = source.buffers
    assert plain(result) == plain(source)
    assert_close(opened(written).predict(X)[0], run_litert(written, [X])[0][:, 0])


def with_unknown_field(value):
    root = parse(mlp().to_bytes(), schema.MODEL)
    root.tables(schema.Model.SUBGRAPHS)[0].tables(schema.Subgraph.TENSORS)[0].set(15, "I", value)
    return b"".join(serialize(root, b"TFL3"))


def test_a_field_of_a_future_schema_survives_or_stops_the_run_beforehand(opened):
    model = opened(with_unknown_field(77777))
    model.replace_head(4)
    tensor = parse(train(model), schema.MODEL).tables(2)[0].tables(0)[0]
    assert tensor.get(15, "I") == 77777
    model = opened(with_unknown_field(8))  # It may point at something, which a rewrite would lose.
    assert len(train(model)) == len(with_unknown_field(8))
    model.replace_head(4)
    with pytest.raises(ModelError, match="field 15 of a Tensor table comes from a newer schema"):
        train(model)


def test_buffers_behind_the_flatbuffer_are_read_and_written(opened, monkeypatch):
    inline = mlp()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_LARGEST_FLATBUFFER", 10)
        content = mlp().to_bytes()
    assert all(buffer.offset > 1 and buffer.data is None for buffer in unpack(content).buffers[1:])
    model = opened(content)
    assert len(train(model)) == len(content)
    train(inline)
    assert_close(inline.predict(X)[0], run_litert(model.to_bytes(), [X])[0][:, 0])
    model.replace_head(5)
    written = train(model)
    assert all(buffer.offset > 1 for buffer in unpack(written).buffers[1:])
    assert_close(model.predict(X)[0], run_litert(written, [X])[0][:, 0])


@pytest.mark.parametrize("block", [1, 2])
def test_sparse_weights_keep_their_pattern(opened, block):
    source = unpack(mlp().to_bytes())
    graph, dense = source.subgraphs[0], constants(mlp())[1]
    kept = np.random.default_rng(0).random((8, 6 // block)) < 0.6
    sparse = tflite.TensorT(shape=[8, 6], buffer=graph.tensors[1].buffer, name="sparse")
    source.buffers[sparse.buffer].data = dense.reshape(8, -1, block)[kept].ravel().view(np.uint8)
    segments, indices = (
        tflite.Int32VectorT(v.tolist()) for v in (np.r_[0, kept.sum(1).cumsum()], kept.nonzero()[1])
    )
    levels = [
        tflite.DimensionMetadataT(0, 8),
        tflite.DimensionMetadataT(1, 0, 1, segments, 1, indices),
        tflite.DimensionMetadataT(0, block),
    ]
    sparse.sparsity = tflite.SparsityParametersT([0, 1, 2], [1], levels)
    graph.tensors.append(sparse)
    graph.tensors[1].buffer = 0
    source.operatorCodes.append(tflite.OperatorCodeT(124, builtinCode=124))
    graph.operators.insert(0, tflite.OperatorT(len(source.operatorCodes) - 1, [8], [1]))
    model = opened(pack(source))
    np.testing.assert_array_equal(constants(model)[8], dense * kept.repeat(block, 1))
    written = train(model)
    assert len(written) == len(pack(source))
    assert ((state_of(model).masters[8] != dense) & (constants(model)[8] != 0)).any()
    np.testing.assert_array_equal(state_of(model).masters[8] != 0, kept.repeat(block, 1))
    assert_close(model.predict(X)[0], run_litert(written, [X])[0][:, 0])


def described(calibrated=False):
    """With TFLite metadata that names a label file."""
    files = [Table(children={0: Vector.text("names.txt")}).set(2, "b", 2)]
    files += [Table(children={0: Vector.text("scores.txt")}).set(2, "b", 4)] * calibrated
    root = Table(children={3: [Table(children={3: [Table(children={6: files})]})]})
    return b"".join(
        serialized(state_of(mlp()), {"TFLITE_METADATA": b"".join(serialize(root, b"M001"))})
    )


def test_damaged_metadata_costs_a_warning_and_stays_in_the_file(cli):
    damaged = b"\xff" * 40
    Path("m.tflite").write_bytes(
        b"".join(serialized(state_of(mlp()), {"TFLITE_METADATA": damaged}))
    )
    np.savez("d.npz", x=X, y=Y)
    training = "m.tflite", "--learning-rate", 0.01, "--input-std", 2, "-o", "out.tflite"
    for command in ("predict", "m.tflite", "-o", "p.npy"), ("eval", "m.tflite"), training:
        result = cli(*command, "--data", "d.npz")
        assert "TFLITE_METADATA is damaged" in result.out + result.err
    assert damaged in Path("out.tflite").read_bytes()


def test_labels_in_the_zip_follow_the_new_classes(opened):
    model, notes = opened(with_zip(described(True), names="a\nb\nc\n", other="x")), Recorder()
    model.replace_head(2)
    model.fit(Data(X, np.array(["dog", "cat"])[Y % 2]), Settings(learning_rate=0.1), notes)
    archive = zipfile.ZipFile(io.BytesIO(model.to_bytes()))
    assert (archive.read("names.txt"), archive.read("other.txt")) == (b"cat\ndog\n", b"x")
    assert notes.said("other.txt stays as it is")
    assert notes.said("score calibration in the appended scores.txt")
    assert run_litert(model.to_bytes(), [X])[0].shape == (60, 1, 2)


def test_names_that_the_model_knows_keep_their_outputs(opened):
    model = opened(with_zip(described(), names="zebra\nyak\nant\n"))
    named = model.evaluate(Data(X[Y > 0], np.array(["zebra", "yak", "ant"])[Y[Y > 0]]))
    assert named.loss == model.evaluate(Data(X[Y > 0], Y[Y > 0])).loss


def test_onert_runs_what_we_trained(tmp_path):
    model, (x, y) = cnn(format="circle"), blobs(16, (12, 12, 3))
    model.fit(Data(x, y), Settings(learning_rate=0.01, batch_size=8))
    model.save(tmp_path / "m.circle")
    assert_close(model.predict(x)[0], run_onert(tmp_path / "m.circle", [x])[0][:, 0])


def test_the_source_may_vanish_or_be_overwritten(tmp_path):
    path = tmp_path / "m.tflite"
    mlp((6, 1000, 1000, 3)).save(path)
    expected, model = train(load(path)), load(path)
    path.write_bytes(b"gone")
    assert train(model) == expected


def test_train_save_train_equals_train_train(tmp_path):
    first, second = mlp(), mlp()
    train(first)
    first.save(tmp_path / "m.tflite")
    train(second)
    assert train(first) == train(second) == train(load(tmp_path / "m.tflite"))


def operator(model, index=0):
    return model.subgraphs[0].operators[index]


def tensor(model, index):
    return model.subgraphs[0].tensors[index]


def quantized(scale, zero_point, axis=0):
    def damage(model):
        tensor(model, 2).type = 2
        tensor(model, 2).quantization = tflite.QuantizationParametersT(
            scale=scale, zeroPoint=zero_point, quantizedDimension=axis
        )

    return damage


DAMAGE = {
    "refers to tensor 99": lambda m: setattr(operator(m), "inputs", [0, 99, 2]),
    "lacks its first input": lambda m: setattr(operator(m), "inputs", []),
    "takes no input 3": lambda m: setattr(operator(m), "inputs", [0, 1, 2, 1]),
    "cycle": lambda m: setattr(operator(m), "inputs", [6, 1, 2]),
    "already has a source": lambda m: setattr(operator(m, 1), "outputs", [3]),
    "has code 9": lambda m: setattr(operator(m), "opcodeIndex", 9),
    "refers to buffer 99": lambda m: setattr(tensor(m, 1), "buffer", 99),
    "has no data and no producer": lambda m: setattr(tensor(m, 1), "buffer", 0),
    "needs 224 bytes": lambda m: setattr(tensor(m, 1), "shape", [8, 7]),
    "does not fit weights": lambda m: setattr(tensor(m, 0), "shape", [1, 5]),
    "is declared": lambda m: setattr(tensor(m, 3), "shape", [1, 9]),
    "the limit is 8": lambda m: setattr(tensor(m, 0), "shape", [1] * 9),
    "the limit is 2,147,483,647": lambda m: setattr(tensor(m, 0), "shape", [2**20, 2**20]),
    "option activation is 77": lambda m: setattr(
        operator(m).builtinOptions, "fusedActivationFunction", 77
    ),
    "option beta is nan": lambda m: setattr(operator(m, 2).builtinOptions, "beta", np.nan),
    "scale -1": quantized([-1.0], [0]),
    "3 scales": quantized([1.0] * 3, [0] * 3),
    "zero points": quantized([1.0], [2**40]),
    "no graph": lambda m: setattr(m, "subgraphs", []),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(opened, message):
    source = unpack(mlp().to_bytes())
    DAMAGE[message](source)
    with pytest.raises(ModelError, match=f"in.tflite: .*{message}"):
        opened(pack(source))
