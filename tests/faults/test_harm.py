"""A run never makes a model worse in silence."""

import json

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Settings, load
from onert_train.circle.describing import describing_entry
from onert_train.circle.memo import InputScaling
from onert_train.edits.export import serialized
from onert_train.model import state_of
from onert_train.training import tuning
from onert_train.training.learner import Learner
from tests.faults.material import FIVE, blob_model, flower_model, pictures, write_folders
from tests.faults.number_types import converted
from tests.support import (
    SHARED,
    Recorder,
    blobs,
    mlp,
    needs_shared,
    normal,
    require,
    run_litert,
    shared_model,
)

RUINOUS = ["--learning-rate", 3, "--epochs", 2]


def with_normalisation(model, mean, std):
    """As another tool would have described it: in the standard metadata alone."""
    state = state_of(model)
    scalings = {state.graph.inputs[0]: InputScaling(mean, std, 0, 1, True)}
    return load(b"".join(serialized(state, describing_entry(state.file, scalings, {}))))


@pytest.fixture
def good(project):
    blob_model().save(project / "good.tflite")
    return project / "good.tflite"


@pytest.mark.parametrize("validation", [None, Data(*blobs(30, seed=5))])
def test_before_and_after_are_the_models_own_figures(validation):
    model, (x, y) = mlp(), blobs()
    samples = validation or Data(x, y)
    start = model.evaluate(samples)
    history = model.fit(Data(x, y, validation=validation), Settings(learning_rate=0.01))
    assert [epoch.epoch for epoch in history.epochs] == [1, 2, 3, 4, 5]
    for ours, theirs in (history.before, start), (history.after, model.evaluate(samples)):
        assert (ours.loss, ours.accuracy) == pytest.approx((theirs.loss, theirs.accuracy))


def test_a_large_training_set_is_measured_on_a_sample_and_a_smoke_run_not_at_all():
    history = mlp().fit(
        Data(*blobs(30_000)), Settings(epochs=1, learning_rate=0.01, batch_size=999)
    )
    assert history.before.samples == history.after.samples == 2048
    assert mlp().fit().before is None


def test_the_table_and_the_report_begin_with_the_start_and_the_head(cli, project):
    out = cli("m.tflite", "--data", "d.npz", "--num-classes", 3, "--report", "r.json").out
    report, rows = (
        json.loads((project / "r.json").read_text()),
        out.split("ms/step")[1].splitlines(),
    )
    assert [row.split()[0] for row in rows[2:5]] == ["start", "head", "1"]
    assert report["before"]["loss"] == pytest.approx(np.log(3), abs=0.01)
    assert f"{report['before']['loss']:.4f}  {report['after']['loss']:.4f}" in out.replace(
        "   ", "  "
    )
    assert len(report["epochs"]) == 5 and report["head"]["accuracy"] > 0.8
    assert "Warning" not in out


@pytest.mark.parametrize("split", [[], ["--validation-split", 0.3]])
def test_the_starting_weights_compete_for_best(cli, good, split):
    source = good.read_bytes()
    out = cli(good, "--data", "d.npz", *RUINOUS, "--keep-best", "-o", good, *split).out
    assert good.read_bytes() == source
    assert "Warning: no epoch has a lower loss than the starting weights" in out


def test_a_worse_model_is_announced_and_an_overwritten_source_kept(cli, good):
    source = good.read_bytes()
    out = cli(good, "--data", "d.npz", *RUINOUS, "-o", good).out
    assert "Warning: the trained model is worse" in out
    assert good.with_name("good.before.tflite").read_bytes() == source != good.read_bytes()


def test_a_worse_regression_is_announced_too():
    model, notes, x = mlp(ending=None), Recorder(), normal(40, 6)
    model.fit(Data(x, model.predict(x)[0] + 0.01), Settings(learning_rate=1), notes)
    assert notes.said("is worse")


@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_do_no_harm_on_15_samples(seed):
    """Two of them have wrong labels."""
    model, test, (x, y) = blob_model(), Data(*blobs(600, seed=7)), blobs(15, seed=seed + 20)
    start, y[:2] = model.evaluate(test).accuracy, (y[:2] + 1) % 3
    model.fit(Data(x, y), Settings(seed=seed))
    assert model.evaluate(test).accuracy >= start - 0.01


@needs_shared
def test_the_defaults_hold_over_a_long_run_of_embeddings(tmp_path):
    from benchmarks.pairs import Maker

    pair = Maker(SHARED, tmp_path).embeddings()
    pair.model.fit(pair.training, Settings(epochs=40, num_classes=10, seed=2))
    assert pair.model.evaluate(pair.test).accuracy >= 0.86


@pytest.fixture
def reckless(monkeypatch):
    """The run chooses a rate that it cannot survive."""
    monkeypatch.setattr(tuning, "_rounded", lambda rate: 10.0)
    return {"epochs": 30, "batch_size": 6, "head_first": 0}


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_run_that_collapses_goes_back_and_on_at_a_lower_rate(reckless, optimizer):
    data, notes, guarded, given = Data(*blobs()), Recorder(), blob_model(), blob_model()
    history = guarded.fit(data, Settings(**reckless, optimizer=optimizer), notes)
    assert notes.said("goes back to its last good weights") and history.after.accuracy > 0.95
    untouched = given.fit(data, history.info.settings, notes := Recorder())
    assert untouched.after.loss > 5 * history.after.loss and not notes.said("goes back")


@pytest.mark.parametrize("stop_after", [10, 16, 31, 100])
def test_a_guarded_run_resumes_to_the_same_bytes(reckless, tmp_path, stop_after):
    data, whole, parted = Data(*blobs()), blob_model(), blob_model()
    whole.fit(data, Settings(**reckless))
    settings = Settings(**reckless, checkpoint_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        blob_model().fit(data, settings, Recorder(stop_after))
    parted.fit(data, settings)
    assert parted.to_bytes() == whole.to_bytes()


def test_a_chosen_rate_that_overflows_is_lowered(monkeypatch):
    monkeypatch.setattr(tuning, "_rounded", lambda rate: 3.0)
    x, notes = normal(64, 6), Recorder()
    settings = Settings(optimizer="sgd", epochs=40, batch_size=8, head_first=0, warmup=0)
    history = mlp(ending=None).fit(Data(x, 3 * x[:, :3]), settings, notes)
    assert notes.said("is not finite") and history.after.loss < history.before.loss / 5


@pytest.mark.parametrize(("count", "epochs"), [(15, 5), (200, 3), (3000, 1)])
def test_trials_pass_at_most_a_fifth_of_the_runs_samples(monkeypatch, count, epochs):
    """A sample in a step costs three times one that only runs forward."""
    work = []
    for name, cost in ("sums_by", 1), ("first_update", 3):

        def counting(*arguments, original=getattr(Learner, name), cost=cost):  # noqa: B008
            work.append(cost * len(arguments[-1]))
            return original(*arguments)

        monkeypatch.setattr(Learner, name, counting)
    blob_model().fit(Data(*blobs(count, seed=3)), Settings(epochs=epochs))
    assert 0 < sum(work) <= (sum(work) + 3 * count * epochs) / 5


def test_small_updates_survive_float16():
    b = GraphBuilder()
    halves = b.op("DEQUANTIZE", (1 + normal(1, 4096) / 10).astype(np.float16))
    model = b.build(b.op("FULLY_CONNECTED", b.input((1, 4096)), halves), format="tflite")
    x = np.abs(normal(8, 4096))
    (start,), twin = model.predict(x), model.copy()
    twin.dequantize()
    for each in model, twin:  # Each weight moves by a tenth of a float16 step.
        each.fit(Data(x, start + 1), Settings(epochs=1, batch_size=8, learning_rate=1e-4))
    gained = [run_litert(m.to_bytes(), [x])[0].mean() - start.mean() for m in (model, twin)]
    assert gained == pytest.approx([1e-4 * x.sum(axis=1).mean()] * 2, rel=0.05)


@needs_shared
def test_a_real_float16_file_learns_as_its_float32_twin():
    model = load(shared_model("face_detection_short_range"))
    x, name = np.abs(normal(4, 128, 128, 3)) / 3, model.outputs[0].name
    data, twin = Data(x, {name: model.predict(x)[0] + 3}), model.copy()
    twin.dequantize()
    runs = [
        m.fit(data, Settings(epochs=6, batch_size=4, learning_rate=3e-6)) for m in (model, twin)
    ]
    gains = [run.before.loss - run.after.loss for run in runs]
    assert gains[0] == pytest.approx(gains[1], rel=0.15) and gains[1] > 0.5


@pytest.mark.parametrize("white", [255, 1])
def test_arrays_outside_the_metadatas_range_get_a_warning_with_the_flags(white):
    model, (x, y) = with_normalisation(flower_model(), [127.5], [127.5]), pictures(FIVE)
    model.evaluate(Data(x / 255 * white, y), observer=(notes := Recorder()))
    assert notes.said("expects -1 to 1") and notes.said("--input-mean 127.5 --input-std 127.5")
    for data in Data(x / 127.5 - 1, y), Data(x, y, input_range="-1..1"):
        assert model.evaluate(data, observer=(notes := Recorder())).accuracy > 0.95
        assert not notes.said("Warning")


@pytest.mark.parametrize("more", [[], ["--num-classes", "auto"]])
def test_a_model_without_metadata_that_expects_another_range(cli, tmp_path, more):
    flower_model().save("m.tflite")
    write_folders(tmp_path / "photos", FIVE)
    run = ["m.tflite", "--data", "photos", "--epochs", 1, *more]
    warning = next(line for line in cli(*run).out.splitlines() if line.startswith("Warning"))
    assert "--input-range" in warning and "-1..1" in warning
    assert "Warning" not in cli(*run, "--input-range", "-1..1").out


def test_data_that_was_scaled_twice_gets_a_warning():
    (x, y), notes = pictures(FIVE), Recorder()
    flower_model().evaluate(Data(x / 255, y, input_range="0..1"), observer=notes)
    assert notes.said("--input-mean")


def test_an_int8_input_is_normalised_as_the_metadata_says_and_then_quantized(tmp_path):
    b = GraphBuilder()
    copying = b.build(b.op("RESHAPE", b.input((1, 2, 2, 3)), [1, 2, 2, 3]), format="tflite")
    plain = converted(copying, "int8", np.resize(np.float32([-2.118, 2.64]), (2, 2, 2, 3)))
    model = with_normalisation(plain, [123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
    (tmp_path / "a").mkdir()
    require("PIL.Image").new("RGB", (2, 2), (128,) * 3).save(tmp_path / "a" / "1.png")
    assert model.predict(Data.open(tmp_path))[0][0, 0, 0] == pytest.approx(
        [0.07, 0.21, 0.43], abs=0.01
    )


@needs_shared
class TestAQuantizedStepper:
    @pytest.fixture
    def trained(self):
        x, y = blobs(64, (49, 10, 1), 4)
        model = load(shared_model("kws_ref_model"))
        model.replace_head(4)
        stepper = model.stepper(Settings(train_last=1, learning_rate=0.05))
        for _ in range(80):
            stepper.step(batch := 20 * x, y)
        return model, stepper, batch, y

    def test_its_ranges_cover_the_steps_so_far(self, trained):
        model, stepper, x, y = trained
        before = model.evaluate(Data(x, y))
        stepper.step(x[:1], y[:1], learning_rate=1e-12)
        assert model.evaluate(Data(x, y)).accuracy == before.accuracy > 0.9

    def test_it_keeps_no_array_of_the_callers(self, trained):
        model, stepper, x, y = trained
        stepper.step(x, y, learning_rate=0)
        expected = model.to_bytes()
        stepper.step(x, y, learning_rate=0)
        x[...] = 0
        assert model.to_bytes() == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_is_sure_of_another_class_order_is_retrained_not_wrecked(seed):
    x, y = pictures(FIVE, 24)
    data = Data(x, np.array([0, 1, 3, 4, 2])[y], input_range="-1..1")
    history = flower_model().fit(data, Settings(seed=seed))
    assert history.head and history.after.accuracy > 0.95


def test_a_regression_that_a_constant_beats_gets_a_warning():
    x, notes = normal(200, 6), Recorder()
    mlp((6, 8, 1), None).fit(Data(x, 1000 + x[:, 0]), Settings(learning_rate=0.001), notes)
    assert notes.said("always giving the targets' mean")


def test_arrays_in_another_range_than_the_remembered_get_a_warning():
    model, (x, y) = flower_model(), pictures(FIVE)
    model.fit(Data(x // 2, y, input_range="0..1"), Settings(epochs=0))
    model.evaluate(Data(x // 2 / 127.5 - 1, y), observer=(notes := Recorder()))
    assert notes.said("Warning") and notes.said("trained on values around 0.2")


def test_a_smoke_run_onto_the_source_keeps_a_copy(cli, good):
    source = good.read_bytes()
    cli(good, "-o", good)
    assert good.with_name("good.before.tflite").read_bytes() == source
