"""Chats and plain texts as people save them, and which of their tokens are targets."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, Settings, load
from onert_train.analysis.model_info import ModelInfo
from onert_train.tasks.selection import make_context
from onert_train.training.setup import prepare_run
from tests.builders import language_models
from tests.builders.language_models import TOKENS, write_bundle, write_chats
from tests.support import Recorder, normal, state_of

QUESTION = "what colour is the sky ?"
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "blue"}]
EXPECTED_TARGETS = [f"<s> <user> {QUESTION} <end> <model> [blue] [<end>]"]
PAIR = json.dumps({"prompt": QUESTION, "completion": "blue"})


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("language") / "m.litertlm")


def read_sequences(model, data, **options):
    problem = prepare_run(
        make_context(state_of(load(model)), Data.open(data, **options), Settings())
    )
    return problem.training.inputs[0].column


def show_targets(model, data, **options):
    """Return each sequence as text, with brackets around the tokens that count in the loss."""
    sequences = read_sequences(model, data, **options)
    texts = []
    for ids, targets in map(sequences.get_sequence, range(len(sequences))):
        assert np.array_equal(ids[1:][targets[:-1] >= 0], targets[:-1][targets[:-1] >= 0])
        rest = zip([*ids[1:], targets[-1]], targets, strict=True)
        words = (f"[{TOKENS[i]}]" if target >= 0 else TOKENS[i] for i, target in rest)
        texts.append(" ".join([TOKENS[ids[0]], *words]))
    return texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT})),
        ("a.jsonl", PAIR),
        ("a.jsonl", json.dumps({"instruction": QUESTION, "input": "", "output": "blue"})),
        ("a.jsonl", '{"instruction": "what colour", "input": "is the sky ?", "output": "blue"}'),
        ("a.JSONL", f"\ufeff\r\n{PAIR}\r\n\r\n".replace("prompt", "Prompt ")),
        ("a.json", json.dumps([json.loads(PAIR)], indent=2)),
        ("a.json", json.dumps(CHAT)),
        ("a.txt", PAIR),
        (
            "a.jsonl",
            json.dumps(
                {
                    "conversations": [
                        {"from": "human", "value": QUESTION},
                        {"from": "gpt", "value": "blue"},
                    ]
                }
            ),
        ),
        ("a.csv", f"My chats\n\nPrompt;Completion\n{QUESTION};blue\n;\n"),
    ],
)
def test_each_record_format_gives_the_same_tokens(name, content, bundle_path, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert show_targets(bundle_path, tmp_path / name) == EXPECTED_TARGETS


def test_only_the_answers_of_a_chat_are_targets(bundle_path, tmp_path):
    chat = [{"role": "system", "content": "be brief"}, *CHAT, *CHAT, CHAT[0]]
    turn = f"<user> {QUESTION} <end> <model> [blue] [<end>]"
    data = write_chats(tmp_path / "a.jsonl", [{"messages": chat}])
    assert show_targets(bundle_path, data) == [f"<s> <system> be brief <end> {turn} {turn}"]


def test_plain_text_is_packed_and_each_token_counts_once(bundle_path, tmp_path):
    (tmp_path / "1.txt").write_text("a b c d\ne", encoding="utf-8")
    (tmp_path / "2.txt").write_text("f é a", encoding="utf-8")
    expected = ["<s> a [b] [c] [d]", "<s> d [e] [<end>] [f]", "<s> f [é] [a] [<end>]"]
    assert show_targets(bundle_path, tmp_path, sequence_length=4) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            json.dumps({"prompt": "a " * 40, "completion": "b"}),
            "has 46 tokens, but the model's con",
        ),
        ('{"prompt": "a", "completion": " "}', "has an empty answer"),
        ('{"prompt": "a"}', "has a prompt, but no completion"),
        ('{"text": "a", "label": "b"}', "give --label-column label"),
        ('{"prompt": "a", "completion": "b <end> c"}', "continues after <end>"),
        (json.dumps({"messages": CHAT[:1]}), "has no answer to learn"),
        (json.dumps({"messages": [{"role": "boss", "content": "a"}]}), "has the role 'boss'"),
        (json.dumps({"messages": [CHAT[0], {"role": "gpt", "tool_calls": [1]}]}), "answer empty"),
        (json.dumps({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}), "a history or a weight"),
        ('{"title": "a"}', "has title, but needs messages"),
        ('{"prompt": "<user> a <end>", "completion": "b"}', "through the template already"),
        (PAIR[:-1], "is not JSON"),
    ],
)
def test_a_bad_chat_is_reported_with_its_line(line, message, bundle_path, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{PAIR}\n\n{line}\n")
    with pytest.raises(DataError, match=f"a.jsonl, line 3.*{message}"):
        load(bundle_path).fit(tmp_path / "a.jsonl")


def test_a_samples_weight_applies_to_all_its_sequences(tmp_path):
    template = "{% for m in messages[-2:] %}" + language_models.CHAT_TEMPLATE.partition("%}")[2]
    model = load(write_bundle(tmp_path / "m.litertlm", template=template))
    long, short = CHAT * 2, [CHAT[0], CHAT[1] | {"content": "green"}]
    weighted = model.evaluate(Data([long, short], sample_weights=[0, 1]))
    assert weighted.loss == pytest.approx(model.evaluate(Data([short])).loss)
    with pytest.raises(DataError, match="is for chats"):
        model.evaluate(Data(["a b", "c d"], sample_weights=[0, 1]))


def test_a_tagger_with_as_many_labels_as_segments_is_not_a_language_model():
    b = GraphBuilder()
    rows = (b.op("GATHER", normal(n, 4), b.input((1, 8), np.int32)) for n in (40, 2))
    tags = b.op("FULLY_CONNECTED", b.op("ADD", *rows), normal(2, 4), None, keep_num_dims=True)
    assert not ModelInfo(state_of(b.build(tags))).is_language_model


def test_a_label_column_is_the_answer_and_a_readme_is_skipped(bundle_path, tmp_path):
    (tmp_path / "README.md").write_text("a b c")
    write_chats(tmp_path / "a.jsonl", [{"Text": QUESTION, "kind": "blue"}])
    assert show_targets(bundle_path, tmp_path, label_column="kind") == EXPECTED_TARGETS


def test_targets_that_are_not_shifted_are_refused(bundle_path):
    ids = np.arange(12).reshape(2, 6)
    with pytest.raises(DataError, match="must be the token that follows"):
        load(bundle_path).fit(Data(ids, np.where(ids % 6 < 2, -100, ids)))


def test_a_folders_validation_and_test_files_do_not_train(bundle_path, tmp_path):
    (tmp_path / "d").mkdir()
    for name, count in ("train-00001", 3), ("valid", 2), ("test", 1):
        write_chats(
            tmp_path / f"d/{name}.jsonl", [{"prompt": QUESTION, "completion": "blue"}] * count
        )
    info = load(bundle_path).fit(Data.open(tmp_path / "d"), Settings(epochs=0)).info
    assert (info.samples, info.validation_samples) == (3, 2)


@pytest.mark.parametrize("info", ['{"text": "a b c"}', '{"name": "facts", "rows": 1}'])
def test_a_small_json_file_beside_a_text_is_named_and_not_learned(bundle_path, tmp_path, info):
    (tmp_path / "info.json").write_text(info)
    (tmp_path / "book.txt").write_text("sky blue")
    assert show_targets(bundle_path, tmp_path) == ["<s> sky [blue] [<end>]"]
    load(bundle_path).evaluate(tmp_path, None, recorder := Recorder())
    assert recorder.said("info.json")


def test_fields_that_a_chat_does_not_use_are_named(bundle_path, tmp_path):
    record = {"messages": CHAT, "prompt": "a", "source": "b", "rank": 1}
    data = Data.open(write_chats(tmp_path / "a.jsonl", [record]), ignore_column="rank")
    load(bundle_path).evaluate(data, None, recorder := Recorder())
    assert recorder.said("a.jsonl: 'prompt', 'source'.")


@pytest.mark.parametrize("column", ["Context", 1])
def test_an_ignored_column_is_not_part_of_the_prompt(bundle_path, tmp_path, column):
    (tmp_path / "a.csv").write_text(f"question,context,answer\n{QUESTION},a b,blue")
    assert show_targets(bundle_path, tmp_path / "a.csv", ignore_column=column) == EXPECTED_TARGETS


@pytest.mark.parametrize(
    ("name", "counts"),
    [("web-dev-notes.jsonl", (2, 0)), ("chats_val.jsonl", (1, 1)), ("one.json", (2, 0))],
)
def test_only_the_ends_of_a_name_make_a_split(bundle_path, tmp_path, name, counts):
    for path in tmp_path / "chats.jsonl", tmp_path / name:
        path.write_text(PAIR)
    info = load(bundle_path).fit(tmp_path, Settings(epochs=0)).info
    assert (info.samples, info.validation_samples) == counts


def test_a_text_whose_name_begins_like_documentation_is_learned(bundle_path, tmp_path):
    for name in "notice-to-tenants.txt", "LICENSE-MIT.txt", "ReadMe.md":
        (tmp_path / name).write_text("sky blue")
    assert show_targets(bundle_path, tmp_path) == ["<s> sky [blue] [<end>]"]


def test_a_damaged_chat_file_is_not_taken_for_metadata(bundle_path, tmp_path):
    (tmp_path / "a.jsonl").write_text(PAIR)
    (tmp_path / "b.json").write_text(json.dumps({"messages": [{"rol": "user", "content": "a"}]}))
    with pytest.raises(DataError, match=r"b\.json"):
        show_targets(bundle_path, tmp_path)


def test_held_out_splits_alone_are_not_trained_on(bundle_path, tmp_path):
    for name in "val.jsonl", "test.jsonl":
        (tmp_path / name).write_text(PAIR)
    with pytest.raises(DataError, match="but no training split"):
        show_targets(bundle_path, tmp_path)
