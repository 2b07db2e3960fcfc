"""`--prune`, `--max-size` and `--max-arena`, as a user runs them."""

import json
from functools import cache

import numpy as np
import pytest

from onert_train import BudgetError, Data, GraphBuilder, Settings, SettingsError, load
from tests.builders import task_models
from tests.builders.reference_runtimes import predict_with_micro
from tests.builders.task_datasets import write_detection_dataset, write_segmentation_dataset
from tests.builders.task_models import add_conv
from tests.builders.trained_classifiers import write_flower_folders
from tests.number_types import convert_model, graph_of
from tests.support import Recorder, blobs, dense, mlp, require, run_litert, run_onert

X, Y = blobs(96, (12, 12, 3))


@cache
def _train_model(format):
    b = GraphBuilder()
    x = add_conv(b, b.input((1, 12, 12, 3)), 32)
    x = b.op("ADD", x, add_conv(b, add_conv(b, x, 64, size=1), 32, size=1, seed=1))
    x = b.op("MEAN", add_conv(b, x, 48, stride=2), [1, 2])
    model = b.build(b.op("SOFTMAX", dense(b, x, 3)), format=format)
    model.fit(Data(X, Y), Settings(learning_rate=0.003))
    return model.to_bytes()


def trained_model(format="tflite"):
    return load(_train_model(format))


def make_wide_segmenter():
    b = GraphBuilder()
    x = add_conv(b, b.op("MUL", b.input((1, 48, 48, 3)), np.float32([1 / 128])), 32, stride=2)
    logits = add_conv(b, x, 5, activation="NONE")
    return b.build(b.op("RESIZE_BILINEAR", logits, [48, 48]), format="tflite")


def list_widths(model):
    graph = graph_of(model)
    return [graph.tensors[op.outputs[0]].shape[-1] for op in graph.operations if "CONV" in op.kind]


@pytest.mark.parametrize("labels", [Y, None], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "uint8"])
def test_half_of_the_work_goes_and_the_accuracy_stays(kind, labels):
    model = convert_model(trained_model(), kind, X[:8])
    history = model.fit(Data(X, labels), Settings(prune=0.5, epochs=2))
    assert 0.3 < history.costs_after.macs / history.costs_before.macs <= 0.5
    assert history.costs_after.size == len(model.to_bytes())
    assert all(width % 8 == 0 for width in list_widths(model))
    x, y = blobs(60, (12, 12, 3), seed=1)
    assert np.mean(run_litert(model.to_bytes(), [x])[0][:, 0].argmax(axis=1) == y) > 0.95


def test_a_pruned_circle_file_runs_in_onert(tmp_path):
    model = trained_model("circle")
    model.fit(Data(X, Y), Settings(prune=0.5, epochs=1))
    model.save(tmp_path / "m.circle")
    scores = run_onert(tmp_path / "m.circle", [X])[0].reshape(len(X), -1)
    np.testing.assert_allclose(scores, model.predict(X)[0], atol=1e-4)


def test_a_channel_that_repeats_another_goes_without_loss():
    b = GraphBuilder()
    rng = np.random.default_rng(0)
    weights = np.tile(rng.standard_normal((8, 6), np.float32), (2, 1))
    x = b.op("FULLY_CONNECTED", b.input((1, 6)), weights, None, activation="RELU")
    model = b.build(dense(b, x, 2))
    x = rng.standard_normal((400, 6), np.float32)
    expected = model.predict(x)[0]
    model.fit(Data(x), Settings(prune=0.5, epochs=0))
    assert np.std(model.predict(x)[0] - expected) < 0.05 * np.std(expected)


@pytest.mark.parametrize(
    ("make", "write_dataset"),
    [
        (task_models.make_ssd, write_detection_dataset),
        (task_models.make_yolo, write_detection_dataset),
        (make_wide_segmenter, write_segmentation_dataset),
    ],
)
def test_a_dense_task_takes_a_new_head_a_new_size_and_pruning(make, write_dataset, tmp_path):
    model = make()
    data = Data.open(write_dataset(tmp_path), input_range="0..255")
    history = model.fit(data, Settings(num_classes="auto", input_size=32, prune=0.3, epochs=1))
    assert history.costs_after.macs < 0.7 * (32 / 48) ** 2 * history.costs_before.macs
    assert history.unpruned.metrics.keys() >= history.after.metrics.keys()
    assert run_litert(model.to_bytes(), [np.zeros((1, 32, 32, 3))])


@pytest.mark.parametrize("cost", ["size", "arena"])
def test_a_budget_is_met_with_little_to_spare(cost):
    full = trained_model().fit(Data(X, Y), Settings(max_size=1 << 30, epochs=0)).costs_after
    budget = int(0.7 * getattr(full, cost))
    history = trained_model().fit(Data(X, Y), Settings(epochs=1, **{f"max_{cost}": budget}))
    assert 0.8 * budget < getattr(history.costs_after, cost) <= budget
    assert not history.misses_budget


def test_the_unpruned_model_is_the_self_teacher():
    default, named = trained_model(), trained_model()
    default.fit(Data(X, Y), Settings(prune=0.5, epochs=1))
    named.fit(Data(X, Y), Settings(prune=0.5, epochs=1, teacher="self"))
    assert named.to_bytes() == default.to_bytes()


def test_pruning_without_data_must_be_asked_for(cli):
    trained_model().save("m.tflite")
    command = "m.tflite", "--max-size", "40KB", "-o", "out.tflite"
    assert "give --data" in cli(*command, status=1).err
    assert "is not trained" in cli(*command, "--epochs", 0).out


def test_a_model_within_its_budget_is_not_pruned():
    model, recorder = trained_model(), Recorder()
    model.fit(Data(X, Y), Settings(max_size=1 << 20, epochs=1), recorder)
    assert list_widths(model) == list_widths(trained_model())
    assert recorder.said("not pruned")


def test_a_budget_out_of_reach_is_refused_before_training_with_a_size_that_fits():
    model, recorder = trained_model(), Recorder()
    x, y = blobs(6, (64, 64, 3))
    with pytest.raises(BudgetError, match=r"--input-size \d+ fits with pruning"):
        model.fit(Data(x, y), Settings(input_size=64, max_arena=100_000), recorder)
    assert recorder.steps == 0


def test_a_share_out_of_reach_is_refused():
    with pytest.raises(SettingsError, match="can lose at most 0%"):
        mlp().fit(Data(*blobs()), Settings(prune=0.5))


def test_a_missed_budget_exits_with_3_and_writes_no_model(cli, project):
    cli("m.tflite", "--data", "d.npz", "--max-size", "100B", "-o", "out.tflite", status=3)
    assert not (project / "out.tflite").exists()


@pytest.mark.parametrize("stop_after", [1, 8, 14])
def test_an_interrupted_run_resumes_to_the_same_file(stop_after, tmp_path):
    def fit(folder, observer=None):
        model = trained_model()
        settings = Settings(
            num_classes=3, prune=0.4, quantize="int8", epochs=2, learning_rate=1e-3,
            checkpoint_dir=str(tmp_path / folder),
        )  # fmt: skip
        model.fit(Data(X, Y), settings, observer)
        return model.to_bytes()

    with pytest.raises(KeyboardInterrupt):
        fit("stopped", Recorder(stop_after))
    assert fit("stopped") == fit("whole")


def test_all_options_combine_in_one_command(cli, tmp_path):
    require("tflite_micro")
    trained_model().save(tmp_path / "m.tflite")
    write_flower_folders(tmp_path / "photos", ["rose", "tulip"])
    result = cli(
        *("m.tflite", "--data", "photos", "--input-range", "-1..1", "--num-classes", "auto"),
        *("--input-size", 16, "--quantize", "int8", "--io-type", "int8", "--max-arena", "24KB"),
        *("--checkpoint-dir", "run", "--report", "r.json", "-o", "model.h"),
    )
    assert "Unpruned" in result.out and "Multiply-accumulates" in result.out
    report = json.loads((tmp_path / "r.json").read_text())
    model = load(tmp_path / "model.h")
    assert model.labels == ["rose", "tulip"]
    assert (model.inputs[0].shape, model.inputs[0].dtype) == ((1, 16, 16, 3), np.int8)
    arena = model.check_target("tflite-micro").arena
    assert report["costs_after"]["arena"] == pytest.approx(arena, rel=0.1)
    assert arena <= 24 * 1024
    model.save(tmp_path / "out.tflite")
    assert predict_with_micro(tmp_path / "out.tflite", np.zeros((1, 16, 16, 3))).shape == (1, 2)
