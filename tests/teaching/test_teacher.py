"""Learning from another model, with and without labels."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import (
    CheckpointError,
    Data,
    DataError,
    GraphBuilder,
    ModelError,
    Settings,
    SettingsError,
    load,
)
from onert_train.tasks.teaching.lessons import Lessons
from tests.deployed.subgraphs import streaming
from tests.jobs import models
from tests.jobs.material import box_folder, mask_folder, review_files, sound_folder
from tests.language import models as language
from tests.support import Recorder, blobs, cnn, dense, mlp, normal, run_litert

X, Y = blobs(90)
QUICK = Settings(epochs=30, learning_rate=0.02)


def trained(model, *data, **settings):
    model.fit(Data(*data or (X, Y), **settings), QUICK)
    return model


def saved(model, path):
    model.save(path)
    return path


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    model = trained(mlp((6, 16, 3)), labels=["a", "b", "c"])
    return saved(model, tmp_path_factory.mktemp("teacher") / "teacher.tflite")


def disturbed(model, size=0.3):
    model = model.copy()
    weights = model.weights().items()
    model.set_weights({n: w * (1 + size * normal(*w.shape, seed=1)) for n, w in weights})
    return model


def softened(probabilities):
    roots = np.sqrt(probabilities[:, 0].astype(np.float64))
    return roots / roots.sum(1, keepdims=True)


def test_the_loss_is_the_divergence_at_temperature_2(teacher):
    model = mlp()
    p, q = (softened(run_litert(own.to_bytes(), [X])[0]) for own in (load(teacher), model))
    figures = model.evaluate(Data(X), Settings(teacher=teacher))
    assert figures.loss == pytest.approx(4 * (p * np.log(p / q)).sum(1).mean(), rel=1e-4)
    assert figures.metrics["agreement"] == np.mean(p.argmax(1) == q.argmax(1))
    for data in Data(X), Data(X, Y):
        assert model.check(data, Settings(teacher=teacher)) < 1e-5


@pytest.mark.parametrize("ending", ["SOFTMAX", None])
def test_a_smaller_model_learns_the_classes_and_their_names_without_labels(teacher, ending):
    model = mlp((6, 4, 5), ending)
    model.fit(Data(X), replace(QUICK, teacher=teacher, num_classes="auto"))
    x, y = blobs(60, seed=5)
    assert np.mean(run_litert(model.to_bytes(), [x])[0][:, 0].argmax(1) == y) > 0.9
    assert load(model.to_bytes()).labels == ["a", "b", "c"]


def test_the_teacher_runs_once_for_each_sample(teacher, monkeypatch):
    rows, computed = [], Lessons._computed
    monkeypatch.setattr(
        Lessons, "_computed", lambda self, pick: rows.extend(pick.rows) or computed(self, pick)
    )
    mlp().fit(Data(X), Settings(teacher=teacher, epochs=3))
    assert sorted(rows) == list(range(len(X)))


def test_labels_judge_and_the_teacher_adds_to_what_they_teach(teacher):
    model, data = mlp(), Data(X, Y)
    settings = Settings(epochs=1, batch_size=90, learning_rate=0, teacher=teacher)
    own, taught = model.evaluate(data), model.evaluate(Data(X), settings)
    history = model.fit(data, replace(settings, loss_weight={"teacher": 0.5, "labels": 2}))
    assert history.epochs[0].loss == pytest.approx(2 * own.loss + 0.5 * taught.loss, rel=1e-5)
    assert history.after.loss == pytest.approx(own.loss) == model.evaluate(data, settings).loss
    assert history.epochs[0].accuracy == pytest.approx(own.accuracy)
    alone = model.fit(data, replace(settings, loss_weight={"labels": 0}))
    assert alone.epochs[0].loss == pytest.approx(taught.loss, rel=1e-5)


def test_labelled_validation_data_judges_a_run_without_labels(teacher, cli, tmp_path):
    mlp().save("m.tflite")
    np.save("x.npy", X)
    np.savez("held.npz", x=X, y=Y)
    flags = "--data", "x.npy", "--teacher", teacher, "--validation-data", "held.npz"
    out = cli("m.tflite", *flags, "--epochs", 20, "-o", "o.tflite", "--report", "r.json").out
    assert "The teacher has accuracy" in out and "Agreement" in out and "Val accuracy" in out
    assert load("o.tflite").evaluate(Data(X, Y)).accuracy > 0.9
    assert "agreement" in cli("eval", "o.tflite", *flags[:4]).out
    assert str(teacher) in cli("m.tflite", *flags, "-o", teacher, status=1).err


def test_classes_in_another_order_are_matched_by_name(teacher):
    model = trained(mlp(), X, 2 - Y, labels=["c", "b", "a"])
    assert model.evaluate(Data(X), Settings(teacher=teacher)).metrics["agreement"] > 0.9
    assert model.check(Data(X), Settings(teacher=teacher)) < 1e-5
    with pytest.raises(DataError, match="does not fit the model's"):
        trained(mlp(), labels=["a", "b", "z"]).fit(Data(X), Settings(teacher=teacher))


def test_its_own_start_keeps_a_model_from_forgetting(teacher):
    x, wrong, kept = X[Y == 0], np.ones(30, int), {}
    for weight in 0, 5:
        model = load(teacher)
        model.fit(Data(x, wrong), replace(QUICK, teacher="self", loss_weight={"teacher": weight}))
        kept[weight] = model.evaluate(Data(X, Y)).accuracy
    assert kept[5] > 0.9 and kept[0] < 0.7
    for name in "self", teacher:
        with pytest.raises(SettingsError, match="nothing to learn without labels"):
            load(teacher).fit(Data(X), Settings(teacher=name))


def test_with_new_classes_it_holds_the_old_ones_or_the_features(teacher):
    x, y = blobs(120, classes=4)
    names, settings = np.array(["a", "b", "c", "d"]), replace(QUICK, teacher="self")
    model = load(teacher)
    model.fit(Data(x, names[y]), replace(settings, add_classes=True))
    assert model.evaluate(Data(x, names[y])).accuracy > 0.9
    model, notes = load(teacher), Recorder()
    model.fit(Data(X, np.where(Y, "no", "yes")), replace(settings, num_classes="auto"), notes)
    assert notes.said("holds the features") and model.evaluate(Data(X, Y == 0)).accuracy > 0.9


JOBS = {
    "boxes": (models.ssd, box_folder),
    "yolo": (models.yolo, box_folder),
    "masks": (models.segmenter, mask_folder),
    "argmax": (lambda: models.segmenter(ending="ARG_MAX"), mask_folder),
    "sounds": (models.listener, sound_folder),
    "texts": (models.reader, review_files),
}


@pytest.mark.parametrize("job", JOBS)
def test_each_job_learns_from_a_teacher(job, tmp_path):
    make, write = JOBS[job]
    options = {"tokenizer": tmp_path / "d/tokenizer.json"} if job == "texts" else {}
    data, model = Data.open(write(tmp_path / "d"), **options), make()
    model.fit(data, Settings(num_classes="auto", epochs=1, learning_rate=0.01))
    path = saved(model, tmp_path / "teacher.tflite")
    alone = Settings(teacher=path, loss_weight={"labels": 0}, epochs=8, batch_size=8)
    pupil = disturbed(model, 1 if job == "sounds" else 0.3)
    before = pupil.evaluate(data, alone).loss
    pupil.fit(data, replace(alone, learning_rate=0.003))
    assert model.evaluate(data, alone).loss < before / 100
    assert pupil.evaluate(data, alone).loss < 0.6 * before
    mixed = disturbed(model).fit(data, Settings(teacher=path, epochs=1))
    assert mixed.info.settings.task == model.fit(data, Settings(epochs=0)).info.settings.task
    assert any(name.startswith("teacher") for name in mixed.info.losses)


def test_the_teacher_sees_each_flip_and_crop_at_its_own_size(tmp_path):
    def brightness_on_the_left(size):
        b, left = GraphBuilder(), np.arange(size) < size // 2
        weights = np.broadcast_to(left[:, None], (1, size, size, 3)).reshape(1, -1) / size**2 / 255
        x = b.op("RESHAPE", b.input((1, size, size, 3)), [1, -1])
        return b.build(b.op("FULLY_CONNECTED", x, weights, None), format="tflite")

    data = Data.open(mask_folder(tmp_path / "d") / "images")
    settings = Settings(teacher=saved(brightness_on_the_left(16), tmp_path / "t.tflite"), epochs=2)
    history = brightness_on_the_left(32).fit(
        data, replace(settings, learning_rate=0, flip=True, crop=True)
    )
    (outputs,) = brightness_on_the_left(32).predict(data)
    assert max(epoch.loss for epoch in history.epochs) < 0.05 * outputs.var()


def test_a_streaming_model_matches_each_time_step(tmp_path):
    x, model = normal(16, 5, 3), disturbed(streaming())
    settings = replace(QUICK, teacher=saved(streaming(), tmp_path / "t.tflite"))
    history = model.fit(Data(x), settings, notes := Recorder())
    assert history.after.loss < history.before.loss / 5 and not notes.said("only the last one")


def test_a_taught_run_resumes_and_knows_its_teacher(teacher, tmp_path):
    settings = Settings(teacher=teacher, epochs=3)
    (whole := mlp()).fit(Data(X), settings)
    settings = replace(settings, checkpoint_dir=str(tmp_path / "saved"))
    with pytest.raises(KeyboardInterrupt):
        mlp().fit(Data(X), settings, Recorder(stop_after=4))
    other = saved(disturbed(load(teacher)), tmp_path / "other.tflite")
    with pytest.raises(CheckpointError, match="the data differs"):
        mlp().fit(Data(X), replace(settings, teacher=other))
    (resumed := mlp()).fit(Data(X), settings)
    assert resumed.to_bytes() == whole.to_bytes()


def test_a_stepper_takes_a_teacher(teacher):
    stepper = mlp().stepper(Settings(teacher=teacher, learning_rate=0.03))
    losses = [stepper.step(X[n % 3 :: 3], ()) for n in range(60)]
    assert sum(losses[-3:]) < sum(losses[:3]) / 5


def test_a_teacher_that_does_not_fit_is_refused(teacher, tmp_path):
    with pytest.raises(DataError, match=r"gives 'y' \[3\].* --num-classes auto"):
        mlp((6, 5)).fit(Data(X), Settings(teacher=teacher))
    with pytest.raises(DataError, match=r"for the teacher, .* needs"):
        mlp().fit(Data(X), Settings(teacher=saved(cnn(), tmp_path / "t.tflite")))
    with pytest.raises(ModelError, match=r"the teacher missing.tflite: cannot read"):
        mlp().fit(Data(X), Settings(teacher="missing.tflite"))
    with pytest.raises(DataError, match="a teacher needs samples"):
        mlp().fit(None, Settings(teacher=teacher))


@pytest.mark.parametrize("form", [language.stepwise, language.whole_sequence])
def test_a_language_model_follows_its_teacher_s_likeliest_tokens(form, tmp_path):
    ids = np.random.default_rng(0).integers(0, language.VOCABULARY, (8, 13))
    (path := tmp_path / "t.tflite").write_bytes(form("qwen3"))
    model, settings = load(form(bits=8)), Settings(task="language", teacher=path)
    p, q = (own.predict(ids[:, :-1], settings)[0].astype(np.float64) for own in (load(path), model))
    p, q = (np.exp(z) / np.exp(z).sum(-1, keepdims=True) for z in (p, q))
    best = np.argsort(-p)[..., :16]
    p, q = (np.take_along_axis(own, best, -1) for own in (p, q))
    p, q = (np.concatenate([own, 1 - own.sum(-1, keepdims=True)], -1) for own in (p, q))
    expected = (p * np.log(p / q)).sum(-1).mean()
    assert model.evaluate(Data(ids), settings).loss == pytest.approx(expected, rel=1e-3)
    for data in Data(ids), Data(ids[:, :-1], ids[:, 1:]):
        assert model.check(data, settings) < 1e-5
    history = model.fit(Data(ids), replace(settings, learning_rate=0.005))
    assert history.after.loss < history.before.loss / 3


def test_a_new_head_is_matched_by_the_names_in_the_data(tmp_path):
    names = np.array(["a", "b", "c"])
    path = saved(trained(mlp((6, 16, 3)), X, (Y + 1) % 3, labels=["c", "a", "b"]), tmp_path / "t")
    model, settings = mlp((6, 8, 5)), replace(QUICK, teacher=path, num_classes="auto")
    model.fit(Data(X, names[Y]), replace(settings, loss_weight={"teacher": 10}))
    assert model.evaluate(Data(X, names[Y])).accuracy > 0.9
    model = mlp((6, 8, 5))
    history = model.fit(Data(X, validation=Data(X[Y > 0], names[Y[Y > 0]])), settings)
    assert history.after.accuracy > 0.9 and load(model.to_bytes()).labels == ["c", "a", "b"]


def test_inputs_and_outputs_in_another_order_are_matched_by_name(tmp_path):
    def network(step):
        b = GraphBuilder()
        given = {name: b.input((1, 6), name=name) for name in "uv"[::step]}
        outputs = [dense(b, given[x], 3, ord(x), name=f"of_{x}") for x in "uv"]
        return b.build(*outputs[::step], format="tflite")

    data, settings = Data({"u": X, "v": -X}), Settings(teacher=saved(network(-1), tmp_path / "t"))
    assert network(1).evaluate(data, settings).loss == 0
    model = disturbed(network(1))
    weighted = model.evaluate(data, replace(settings, loss_weight={"of_u": 0}))
    assert 0 < weighted.loss < model.evaluate(data, settings).loss
    with pytest.raises(SettingsError, match="no single output 'techer'"):
        model.evaluate(data, replace(settings, loss_weight={"techer": 2}))


def test_twins_that_state_different_scalings_each_get_their_own(tmp_path):
    raw, model = X * 50 + 100, trained(mlp(), X * 50 + 100, Y, input_mean=100, input_std=50)
    settings = Settings(teacher=saved(model, tmp_path / "t.tflite"))
    model.fit(Data(raw, Y, input_mean=0, input_std=200), Settings(epochs=1, learning_rate=0))
    agreement = model.evaluate(Data(raw), settings).metrics["agreement"]
    assert agreement == pytest.approx(model.evaluate(Data(raw, Y)).accuracy, abs=0.05)
    assert agreement < 0.9
