"""The embedding task: its data, its metrics, and the removal of a classifier's head."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings, SettingsError, load
from onert_train.data.identities import draw_balanced, shuffle_in_runs
from onert_train.messages import SILENT
from onert_train.tasks.selection import make_context
from onert_train.training.config import resolve_config
from onert_train.training.setup import prepare_run, split_samples
from tests.builders.task_datasets import write_file, write_text_dataset
from tests.builders.task_models import make_text_classifier
from tests.support import (
    assert_close,
    blobs,
    cnn,
    dense,
    mlp,
    normal,
    require,
    run_litert,
    state_of,
)


def make_people(first, count, per_identity=8):
    """Return samples whose first 4 features tell the identity, and whose other 4 are loud noise."""
    identities = np.arange(first, first + count).repeat(per_identity)
    signal = normal(200, 4, seed=1)[identities] + normal(len(identities), 4, seed=first) / 8
    return np.hstack([signal, 2 * normal(len(identities), 4, seed=first + 1)]), identities


def make_identity_model(size):
    b = GraphBuilder()
    weights = np.eye(size, dtype=np.float32)
    return b.build(
        b.op("FULLY_CONNECTED", b.input((1, size)), weights, np.zeros(size)), format="tflite"
    )


def test_training_helps_with_identities_that_it_never_saw():
    model = make_identity_model(8)
    data = Data(*make_people(0, 60), validation=Data(*make_people(100, 20)))
    history = model.fit(data, task="embed", epochs=10)
    assert history.before.metrics["recall_at_1"] < 0.3
    assert history.after.metrics["recall_at_1"] > 0.8
    assert model.outputs[0].shape == (1, 8)


def test_the_metrics_equal_their_definitions():
    x, identities = make_people(0, 30, 5)
    x[:, 4:] /= 4
    identities[-1] = 99  # It has no partner, and so does not count.
    result = make_identity_model(8).evaluate(Data(x, identities), task="embed", mistakes=True)
    units = x / np.linalg.norm(x, axis=1, keepdims=True)
    similarities = units @ units.T - 3 * np.eye(len(x))
    hits = (identities[similarities.argmax(1)] == identities)[:-1]
    assert result.metrics["recall_at_1"] == pytest.approx(hits.mean())
    assert sorted(mistake.row for mistake in result.mistakes) == np.flatnonzero(~hits).tolist()
    upper = np.triu_indices(len(x), 1)
    is_same = (identities[:, None] == identities)[upper]
    is_accepted = similarities[upper] >= result.metrics["threshold"]
    for rate in 1 - is_accepted[is_same].mean(), is_accepted[~is_same].mean():
        assert rate == pytest.approx(result.metrics["eer"], abs=0.004)


def test_a_split_holds_out_whole_identities():
    x, identities = make_people(0, 10)
    settings = Settings(task="embed", validation_split=0.3)
    setup = prepare_run(
        make_context(state_of(make_identity_model(8)), Data(x, identities), settings)
    )
    setup = split_samples(setup, resolve_config(settings), SILENT)
    held_out = set(identities[setup.validation.rows])
    assert len(held_out) == 3
    assert held_out.isdisjoint(identities[setup.training.rows])


def test_batches_balance_the_identities_and_evaluations_keep_every_sample():
    identities = np.repeat([0, 1, 2], [100, 10, 10])
    rng = np.random.default_rng(0)
    assert np.bincount(identities[draw_balanced(identities, 6, rng)]).min() > 25
    batches = draw_balanced(identities, 40, rng).reshape(-1, 40)
    assert all(len(set(batch)) == 40 for batch in batches.tolist())
    assert sorted(shuffle_in_runs(identities, rng)) == list(range(120))


@pytest.mark.parametrize("quantizes", [False, True])
def test_a_classifier_outputs_the_features_before_its_head(quantizes):
    x, labels = blobs(48, (12, 12, 3))
    model = cnn()
    model.fit(Data(x, labels, labels=["a", "b", "c"]), epochs=1, learning_rate=1e-3)
    if quantizes:
        require("litert_quantizer")
        model.fit(Data(x, labels), quantize="int8", io_type="int8", epochs=0)
    graph = state_of(model).graph
    head = next(op for op in graph.operations if op.kind == "FULLY_CONNECTED")
    (features,) = model.predict(x, loss_at=[str(head.inputs[0])])
    before = model.evaluate(Data(x, labels), task="embed").metrics
    with pytest.raises(SettingsError, match="is a classifier"):
        model.predict(x, task="embed")

    model.fit(Data(x, labels), task="embed", epochs=0)
    saved = load(model.to_bytes())
    assert (saved.outputs[0].shape, saved.labels) == ((1, 16), [])
    assert saved.outputs[0].dtype == (np.int8 if quantizes else np.float32)
    assert_close(run_litert(saved.to_bytes(), [x])[0][:, 0], features, 0.03 if quantizes else 1e-5)
    names = np.array(["ann", "bo", "cy"])[labels]
    assert saved.evaluate(Data(x, names)).metrics == pytest.approx(before)  # It needs no --task.
    assert saved.compare(saved.copy(), Data(x, names)).passed


def open_pairs(path, text, kind="text"):
    write_file(path, text)
    dataset = Data.open(path).load(kind)
    return dataset.inputs[0].column, dataset.first_target


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "anchor,positive\na,b\nc,d\nb,e\n"),
        ("p.csv", "Our pairs\n\nid;Positive;Anchor\n1;b;a\n\n2;d;c\n3;e;b\n"),
        ("p.tsv", "sentence_1\tsentence_2\na\tb\nc\td\nb\te\n"),
        (
            "p.jsonl",
            "\n".join(json.dumps({"anchor": a, "positive": b}) for a, b in ("ab", "cd", "be")),
        ),
    ],
)
def test_pairs_that_share_a_text_are_one_identity(tmp_path, name, text):
    texts, identities = open_pairs(tmp_path / name, text)
    assert list(texts.texts) == list("abcde")
    assert np.unique(identities.read_all(), return_inverse=True)[1].tolist() == [0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("anchor,positive\na,\n", "line 2 has no positive"),
        ("anchor,positive\n", "has no pairs"),
        ("text1,text2,score\na,b,high\n", "line 2 has 'high'"),
    ],
)
def test_bad_pairs_are_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        open_pairs(tmp_path / "p.csv", text)


@pytest.mark.parametrize("levels", [2, 5])
def test_pairs_of_images_with_scores_train_without_a_task(tmp_path, levels):
    rng = np.random.default_rng(0)
    colours = rng.integers(0, 256, (40, 3))
    for index, colour in enumerate(colours):
        write_file(tmp_path / f"{index}.png", np.full((4, 4, 3), colour, np.uint8))
    pairs = rng.integers(0, 40, (150, 2))
    scores = (255 - abs(colours[pairs[:, 0], 0] - colours[pairs[:, 1], 0])) ** 2 * levels // 256**2
    rows = [f"{a}.png,{b}.png,{score}" for (a, b), score in zip(pairs, scores, strict=True)]
    write_file(tmp_path / "pairs.csv", "\n".join(["image1,image2,score", *rows]))
    b = GraphBuilder()
    model = b.build(dense(b, b.op("MEAN", b.input((1, 4, 4, 3)), [1, 2]), 6), format="tflite")
    data = Data.open(tmp_path / "pairs.csv", input_range="-1..1")
    assert model.check(data) < 1e-4
    history = model.fit(data, epochs=15, validation_split=0.2)
    assert history.info.validation_samples == 60
    assert history.after.metrics["spearman"] > history.before.metrics["spearman"] + 0.2
    assert ("eer" in history.after.metrics) == (levels == 2)


@pytest.mark.parametrize(
    ("targets", "options", "error", "message"),
    [
        (np.arange(12), {}, DataError, "some with several samples"),
        (np.zeros(12, int), {}, DataError, "two identities"),
        (normal(12, 3), {}, DataError, "one label for each sample"),
        (np.arange(12) % 3, {"num_classes": "auto"}, SettingsError, "has no classes"),
        (np.arange(12) % 3, {"loss": "mse"}, SettingsError, "own loss"),
        (np.arange(12) % 3, {"batch_size": 2}, SettingsError, "--batch-size"),
    ],
)
def test_what_cannot_work_is_refused(targets, options, error, message):
    with pytest.raises(error, match=message):
        mlp(activation=None).fit(Data(normal(12, 6), targets), task="embed", **options)


def test_an_output_that_is_no_vector_is_refused():
    b = GraphBuilder()
    model = b.build(b.op("CONV_2D", b.input((1, 4, 4, 3)), normal(5, 1, 1, 3), normal(5)))
    with pytest.raises(ModelError, match="--loss-at"):
        model.fit(Data(normal(8, 4, 4, 3), np.arange(8) % 2), task="embed")


def test_an_unknown_column_beside_pairs_may_be_their_score(tmp_path):
    write_text_dataset(tmp_path)
    path = write_file(tmp_path / "p.csv", "text1,text2,gold\ngood,fine,1\ngood,bad,0\n")
    with pytest.raises(DataError, match="'gold', which may say which pairs match"):
        make_text_classifier().fit(path, tokenizer=tmp_path / "tokenizer.json")


def test_numeric_columns_that_are_named_like_pairs_are_features(tmp_path):
    path = write_file(tmp_path / "t.csv", "question1,question2,label\n1,2,0\n3,4,1\n")
    assert mlp((2, 4, 2)).evaluate(path).accuracy is not None


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"prune": 0.2}])
def test_a_classifier_becomes_an_embedder_before_it_is_made_smaller(options):
    require("litert_quantizer")
    model = mlp((8, 32, 16, 3), format="tflite")
    history = model.fit(Data(*make_people(0, 12)), task="embed", epochs=2, **options)
    assert "recall_at_1" in history.after.metrics
    assert model.outputs[0].shape == (1, 16)


def test_data_that_measures_nothing_is_refused(tmp_path):
    model = make_identity_model(8)
    with pytest.raises(DataError, match="holds out one identity"):
        model.fit(Data(*make_people(0, 4)), task="embed", validation_split=0.25)
    with pytest.raises(DataError, match="has 5 samples of 5"):
        model.evaluate(Data(*make_people(0, 5, 1)), task="embed")
    write_text_dataset(tmp_path)
    path = write_file(tmp_path / "p.csv", "text1,text2,same\ngood,fine,yes\nbad,poor,Yes\n")
    with pytest.raises(DataError, match="the same score"):
        make_text_classifier().fit(path, tokenizer=tmp_path / "tokenizer.json")
