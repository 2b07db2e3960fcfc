"""Chats and texts as people save them, and the tokens that count."""

import io
import json

import numpy as np
import pytest

from onert_train import Data, DataError, ModelError, Settings, load
from onert_train.model import state_of
from onert_train.training.problem import pose
from tests.language import models
from tests.language.models import TOKENS, stepwise, write_bundle, write_chats, write_tokenizer
from tests.support import Recorder, require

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
    (tmp_path / "1.txt").write_text("a b c d\ne")
    (tmp_path / "2.txt").write_text("f é a")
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
        ('{"prompt": "a"}', "has prompt, but needs messages"),
        ('{"text": "a", "label": "b"}', "call them prompt and completion"),
        ('{"prompt": "a", "completion": "b <end> c"}', "goes on behind <end>"),
        (json.dumps({"messages": CHAT[:1]}), "has no answer to learn"),
        (json.dumps({"messages": [{"role": "boss", "content": "a"}]}), "has the role 'boss'"),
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
        load(path).fit(Data.open(write_chats(tmp_path / "a.jsonl"), tokenizer=other))


def test_a_tokenizer_that_is_a_little_short_is_doubted(path, tmp_path):
    data = Data.open(
        write_chats(tmp_path / "a.jsonl"),
        tokenizer=write_tokenizer(tmp_path / "t.json", TOKENS[:60]),
    )
    load(path).evaluate(data, None, notes := Recorder())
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
