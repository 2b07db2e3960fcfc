"""Chats and texts as people save them, and the tokens that count."""

import io
import json

import numpy as np
import pytest

from onert_train import Data, DataError, GraphBuilder, ModelError, Settings, load
from onert_train.circle.bundles import Conventions
from onert_train.data.dialect import Dialect
from onert_train.data.tokenizing import read_tokenizer
from onert_train.model import state_of
from onert_train.tasks.language.form import is_language_model
from onert_train.training.problem import pose
from tests.language import models
from tests.language.models import TOKENS, stepwise, write_bundle, write_chats, write_tokenizer
from tests.support import Recorder, normal, require

ASKED = "what colour is the sky ?"
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": "blue"}]
LEARNED = [f"<s> <user> {ASKED} <end> <model> [blue] [<end>]"]
PAIR = json.dumps({"prompt": ASKED, "completion": "blue"})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("language") / "m.litertlm")


def sequences_of(model, data, **options):
    problem = pose(state_of(load(model)), Data.open(data, **options), Settings(), lambda text: None)
    return problem.training.inputs[0].column


def learned(model, data, **options):
    """Each sequence, with brackets around the tokens that count."""
    sequences, texts = sequences_of(model, data, **options), []
    for ids, targets in map(sequences.of_row, range(len(sequences))):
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
        ("a.jsonl", json.dumps({"instruction": ASKED, "input": "", "output": "blue"})),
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
                        {"from": "human", "value": ASKED},
                        {"from": "gpt", "value": "blue"},
                    ]
                }
            ),
        ),
        ("a.csv", f"My chats\n\nPrompt;Completion\n{ASKED};blue\n;\n"),
    ],
)
def test_each_form_gives_the_same_tokens(name, content, path, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert learned(path, tmp_path / name) == LEARNED


def test_each_answer_of_a_chat_counts_and_nothing_else(path, tmp_path):
    chat = [{"role": "system", "content": "be brief"}, *CHAT, *CHAT, CHAT[0]]
    turn = f"<user> {ASKED} <end> <model> [blue] [<end>]"
    data = write_chats(tmp_path / "a.jsonl", [{"messages": chat}])
    assert learned(path, data) == [f"<s> <system> be brief <end> {turn} {turn}"]


def test_a_template_that_writes_the_start_token_does_not_double_it(tmp_path):
    model = write_bundle(tmp_path / "m.litertlm", template="<s> " + models.TEMPLATE)
    assert learned(model, write_chats(tmp_path / "a.jsonl", [{"messages": CHAT}])) == LEARNED


def test_plain_text_is_packed_and_each_token_counts_once(path, tmp_path):
    (tmp_path / "1.txt").write_text("a b c d\ne", encoding="utf-8")
    (tmp_path / "2.txt").write_text("f é a", encoding="utf-8")
    expected = ["<s> a [b] [c] [d]", "<s> d [e] [<end>] [f]", "<s> f [é] [a] [<end>]"]
    assert learned(path, tmp_path, sequence_length=4) == expected


def test_a_bare_model_takes_its_conventions_from_beside_the_tokenizer(path, tmp_path):
    data, tokenizer = write_chats(tmp_path / "a.jsonl", [{"messages": CHAT}]), tmp_path / "t"
    assert learned(stepwise(), data, tokenizer=path) == LEARNED
    write_tokenizer(tokenizer / "tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": {"content": "<end>"}, "add_bos_token": True}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    assert learned(stepwise(), data, tokenizer=tokenizer) == [f"<s> {ASKED} [blue] [<end>]"]
    (tokenizer / "chat_template.jinja").write_text(models.TEMPLATE)
    assert learned(stepwise(), data, tokenizer=tokenizer / "tokenizer.json") == LEARNED


def test_a_bundle_with_sentencepiece_learns_and_answers(tmp_path):
    texts = [f"{chat['prompt']} {chat['completion']}" for chat in models.chats()]
    require("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 9),
        model_writer=(content := io.BytesIO()),
        vocab_size=models.VOCABULARY,
        model_type="bpe",
        user_defined_symbols=models.MARKS[2:6],
        minloglevel=2,
    )
    (tmp_path / "t.model").write_bytes(content.getvalue())
    template = models.TEMPLATE.replace("> ", ">").replace(" <", "<")
    model = load(write_bundle(tmp_path / "m.litertlm", None, tmp_path / "t.model", template))
    model.fit(write_chats(tmp_path / "a.jsonl"), Settings(learning_rate=0.02, epochs=60))
    assert model.generate("what colour is the coal ?") == "black as night"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            json.dumps({"prompt": "a " * 40, "completion": "b"}),
            "has 46 tokens, but the model's con",
        ),
        ('{"prompt": "a", "completion": " "}', "has an empty answer"),
        ('{"prompt": "a"}', "has a prompt, but no completion"),
        ('{"text": "a", "label": "b"}', "give --label-column label"),
        ('{"prompt": "a", "completion": "b <end> c"}', "goes on behind <end>"),
        (json.dumps({"messages": CHAT[:1]}), "has no answer to learn"),
        (json.dumps({"messages": [{"role": "boss", "content": "a"}]}), "has the role 'boss'"),
        (json.dumps({"messages": [CHAT[0], {"role": "gpt", "tool_calls": [1]}]}), "answer empty"),
        (json.dumps({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}), "a history or a weight"),
        ('{"title": "a"}', "has title, but needs messages"),
        ('{"prompt": "<user> a <end>", "completion": "b"}', "through the template already"),
        (PAIR[:-1], "is not JSON"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(line, words, path, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{PAIR}\n\n{line}\n")
    with pytest.raises(DataError, match=f"a.jsonl, line 3.*{words}"):
        load(path).fit(tmp_path / "a.jsonl")


@pytest.mark.parametrize("count", [40, 100])
def test_a_tokenizer_of_another_size_is_refused(count, path, tmp_path):
    other = write_tokenizer(tmp_path / "t.json", [*TOKENS, *map(str, range(40))][:count])
    with pytest.raises(DataError, match=f"has {count} tokens, but the model knows 64"):
        load(stepwise()).fit(Data.open(write_chats(tmp_path / "a.jsonl"), tokenizer=other))


def test_a_tokenizer_that_is_a_little_short_is_doubted(path, tmp_path):
    data = Data.open(
        write_chats(tmp_path / "a.jsonl"),
        tokenizer=write_tokenizer(tmp_path / "t.json", TOKENS[:60]),
    )
    load(stepwise()).evaluate(data, None, notes := Recorder())
    assert notes.said("comes with no chat template")
    assert notes.said("Check that it was trained with this tokenizer")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}", "is damaged"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("hello", "leaves the user's text out"),
    ],
)
def test_a_bad_template_is_refused(template, words, tmp_path):
    model = load(write_bundle(tmp_path / "m.litertlm", template=template))
    with pytest.raises(ModelError, match=words):
        model.fit(write_chats(tmp_path / "a.jsonl"))


def test_a_chat_is_text_and_no_template(path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [{"prompt": "{{ 'a' }}", "completion": "blue"}])
    assert "<user> <unk> <unk> <unk> <end>" in learned(path, data)[0]


def test_text_that_has_its_marks_does_not_get_them_twice(path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [{"text": "<s> sky blue <end>"}])
    assert learned(path, data) == ["<s> sky [blue] [<end>]"]


def test_a_line_break_beside_a_stop_token_stops_nothing(tmp_path):
    file = write_tokenizer(tmp_path / "t.json", [*TOKENS[:-1], "\n"])
    definition = json.loads(file.read_text())
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 63, "content": "\n"})
    file.write_text(json.dumps(definition))
    conventions = Conventions("<s>", [". <end>\n", "? <end>\n"])
    assert Dialect("t", read_tokenizer(file), conventions, 64).stops == [TOKENS.index("<end>")]


def test_a_sample_s_weight_goes_to_all_its_sequences(tmp_path):
    template = "{% for m in messages[-2:] %}" + models.TEMPLATE.partition("%}")[2]
    model = load(write_bundle(tmp_path / "m.litertlm", template=template))
    long, short = CHAT * 2, [CHAT[0], CHAT[1] | {"content": "green"}]
    weighted = model.evaluate(Data([long, short], sample_weights=[0, 1]))
    assert weighted.loss == pytest.approx(model.evaluate(Data([short])).loss)
    with pytest.raises(DataError, match="is for chats"):
        model.evaluate(Data(["a b", "c d"], sample_weights=[0, 1]))


def test_a_tagger_with_as_many_labels_as_segments_is_no_language_model():
    b = GraphBuilder()
    rows = (b.op("GATHER", normal(n, 4), b.input((1, 8), np.int32)) for n in (40, 2))
    tags = b.op("FULLY_CONNECTED", b.op("ADD", *rows), normal(2, 4), None, keep_num_dims=True)
    assert not is_language_model(state_of(b.build(tags)))


def test_a_bundle_takes_no_other_tokenizer_than_its_own(path, tmp_path):
    data, same = write_chats(tmp_path / "a.jsonl"), write_tokenizer(tmp_path / "same.json")
    assert learned(path, data, tokenizer=same) == learned(path, data)
    other = write_tokenizer(tmp_path / "other.json", TOKENS[:7] + TOKENS[:6:-1])
    with pytest.raises(DataError, match="differs from the tokenizer of"):
        learned(path, data, tokenizer=other)


def test_a_label_column_is_the_answer_and_a_readme_is_no_sample(path, tmp_path):
    (tmp_path / "README.md").write_text("a b c")
    write_chats(tmp_path / "a.jsonl", [{"Text": ASKED, "kind": "blue"}])
    assert learned(path, tmp_path, label_column="kind") == LEARNED


def test_targets_that_are_not_shifted_are_refused(path):
    ids = np.arange(12).reshape(2, 6)
    with pytest.raises(DataError, match="must be the token that follows"):
        load(path).fit(Data(ids, np.where(ids % 6 < 2, -100, ids)))


def test_a_folders_held_out_files_do_not_train(path, tmp_path):
    (tmp_path / "d").mkdir()
    for name, count in ("train-00001", 3), ("valid", 2), ("test", 1):
        write_chats(tmp_path / f"d/{name}.jsonl", [{"prompt": ASKED, "completion": "blue"}] * count)
    info = load(path).fit(Data.open(tmp_path / "d"), Settings(epochs=0)).info
    assert (info.samples, info.validation_samples) == (3, 2)
