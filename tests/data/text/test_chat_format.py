"""A language model's tokenizer, chat template, and start and stop tokens."""

import io
import json
import shutil

import pytest

from onert_train import Data, DataError, ModelError, Settings, load
from onert_train.circle.bundles import ChatConfig
from onert_train.data.text.chat_format import ChatFormat
from onert_train.data.text.tokenizer import read_tokenizer
from tests.builders import language_models
from tests.builders.language_models import (
    CHAT_TEMPLATE,
    TOKENS,
    make_kv_cache_model,
    write_bundle,
    write_chats,
    write_tokenizer,
)
from tests.data.text.test_corpus import (
    CHAT,
    EXPECTED_TARGETS,
    QUESTION,
    read_sequences,
    show_targets,
)
from tests.support import SHARED, Recorder, needs_shared, require, state_of


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("language") / "m.litertlm")


def write_saved_tokenizer(folder, template):
    """Write a tokenizer's folder as `transformers` saves it, and return the folder."""
    write_tokenizer(folder / "tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": "<end>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


@pytest.mark.parametrize(
    ("template", "in_bundle"),
    [
        ("<s> " + CHAT_TEMPLATE, "<s> " + EXPECTED_TARGETS[0]),
        ("{{ bos_token }} " + CHAT_TEMPLATE, EXPECTED_TARGETS[0]),
        (
            CHAT_TEMPLATE.replace("<end>", "{{ eos_token }}"),
            f"<s> <user> {QUESTION} <model> [blue] [<end>]",
        ),
    ],
)
def test_start_and_end_tokens_are_those_that_the_runtime_sends(tmp_path, template, in_bundle):
    data = write_chats(tmp_path / "a.jsonl", [{"messages": CHAT}])
    bundle = write_bundle(tmp_path / "m.litertlm", template=template)
    assert show_targets(bundle, data) == [in_bundle]
    tokenizer = write_saved_tokenizer(tmp_path / "t", template)
    assert show_targets(make_kv_cache_model(), data, tokenizer=tokenizer) == EXPECTED_TARGETS


def test_a_chats_tools_reach_the_template(bundle_path, tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + CHAT_TEMPLATE
    model = write_bundle(tmp_path / "m.litertlm", template=template)
    tools = [{"name": "freeze"}, {"name": "card"}]
    records = [{"messages": CHAT, "tools": form} for form in (tools, json.dumps(tools))]
    data = write_chats(tmp_path / "a.jsonl", records)
    assert show_targets(model, data) == [EXPECTED_TARGETS[0].replace("<s>", "<s> freeze card")] * 2
    with pytest.raises(DataError, match="line 1: it has tools, but the chat template does not"):
        show_targets(bundle_path, data)
    assert show_targets(bundle_path, data, ignore_column="tools") == EXPECTED_TARGETS * 2


@pytest.mark.parametrize(
    "content", ["m.content", "m.content.split('</think>')[-1]"], ids=["kept", "stripped"]
)
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"content": "<think> a </think> blue"}, "[a] [</think>] [blue]"),
        ({"content": "a </think> blue"}, "[a] [</think>] [blue]"),
        ({"content": "blue", "reasoning_content": "a"}, "[a] [</think>] [blue]"),
        ({"content": "blue"}, "[</think>] [blue]"),
    ],
)
def test_thinking_that_the_prompt_opens_is_closed_once(
    tmp_path, monkeypatch, content, answer, expected
):
    tokens = [*TOKENS[:-2], "<think>", "</think>"]
    monkeypatch.setattr("tests.data.text.test_corpus.TOKENS", tokens)
    template = CHAT_TEMPLATE.replace("m.content", content).replace("<model> ", "<model> <think>\n")
    tokenizer = write_tokenizer(tmp_path / "t.json", tokens)
    model = write_bundle(tmp_path / "m.litertlm", None, tokenizer, template)
    data = write_chats(tmp_path / "a.jsonl", [{"messages": [CHAT[0], CHAT[1] | answer]}])
    assert show_targets(model, data) == [
        f"<s> <user> {QUESTION} <end> <model> <think> {expected} [<end>]"
    ]


def test_a_model_without_a_bundle_reads_the_files_beside_its_tokenizer(bundle_path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [{"messages": CHAT}])
    tokenizer = tmp_path / "t"
    assert show_targets(make_kv_cache_model(), data, tokenizer=bundle_path) == EXPECTED_TARGETS
    write_tokenizer(tokenizer / "tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": {"content": "<end>"}, "add_bos_token": True}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    assert show_targets(make_kv_cache_model(), data, tokenizer=tokenizer) == [
        f"<s> {QUESTION} [blue] [<end>]"
    ]
    (tokenizer / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert (
        show_targets(make_kv_cache_model(), data, tokenizer=tokenizer / "tokenizer.json")
        == EXPECTED_TARGETS
    )


def test_a_bundle_with_sentencepiece_learns_and_answers(tmp_path):
    texts = [f"{chat['prompt']} {chat['completion']}" for chat in language_models.make_chats()]
    require("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 9),
        model_writer=(content := io.BytesIO()),
        vocab_size=language_models.VOCAB_SIZE,
        model_type="bpe",
        user_defined_symbols=language_models.SPECIAL_TOKENS[2:6],
        minloglevel=2,
    )
    (tmp_path / "t.model").write_bytes(content.getvalue())
    template = CHAT_TEMPLATE.replace("> ", ">").replace(" <", "<")
    model = load(write_bundle(tmp_path / "m.litertlm", None, tmp_path / "t.model", template))
    model.fit(write_chats(tmp_path / "a.jsonl"), Settings(learning_rate=0.02, epochs=60))
    assert model.generate("what colour is the coal ?") == "black as night"


@pytest.mark.parametrize("count", [40, 100])
def test_a_tokenizer_of_another_size_is_refused(count, bundle_path, tmp_path):
    other = write_tokenizer(tmp_path / "t.json", [*TOKENS, *map(str, range(40))][:count])
    with pytest.raises(DataError, match=f"has {count} tokens, but the model knows 64"):
        load(make_kv_cache_model()).fit(
            Data.open(write_chats(tmp_path / "a.jsonl"), tokenizer=other)
        )


def test_a_slightly_smaller_tokenizer_gets_a_warning(bundle_path, tmp_path):
    data = Data.open(
        write_chats(tmp_path / "a.jsonl"),
        tokenizer=write_tokenizer(tmp_path / "t.json", TOKENS[:60]),
    )
    load(make_kv_cache_model()).evaluate(data, None, recorder := Recorder())
    assert recorder.said("comes with no chat template")
    assert recorder.said("Check that it was trained with this tokenizer")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "is damaged"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("hello", "leaves the user's text out"),
    ],
)
def test_a_bad_template_is_refused(template, message, tmp_path):
    model = load(write_bundle(tmp_path / "m.litertlm", template=template))
    with pytest.raises(ModelError, match=message):
        model.fit(write_chats(tmp_path / "a.jsonl"))


def test_jinja_syntax_in_a_chat_is_not_evaluated(bundle_path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [{"prompt": "{{ 'a' }}", "completion": "blue"}])
    assert "<user> <unk> <unk> <unk> <end>" in show_targets(bundle_path, data)[0]


def test_start_and_end_tokens_in_a_text_are_not_doubled(bundle_path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [{"text": "<s> sky blue <end>"}])
    assert show_targets(bundle_path, data) == ["<s> sky [blue] [<end>]"]


def test_a_line_break_declared_with_a_stop_token_is_not_one(tmp_path):
    file = write_tokenizer(tmp_path / "t.json", [*TOKENS[:-1], "\n"])
    definition = json.loads(file.read_text())
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 63, "content": "\n"})
    file.write_text(json.dumps(definition))
    conventions = ChatConfig("<s>", [". <end>\n", "? <end>\n"])
    assert ChatFormat("t", read_tokenizer(file), conventions, 64).stop_ids == [
        TOKENS.index("<end>")
    ]


def test_a_bundle_refuses_a_different_tokenizer(bundle_path, tmp_path):
    data = write_chats(tmp_path / "a.jsonl")
    same = write_tokenizer(tmp_path / "same.json")
    assert show_targets(bundle_path, data, tokenizer=same) == show_targets(bundle_path, data)
    other = write_tokenizer(tmp_path / "other.json", TOKENS[:7] + TOKENS[:6:-1])
    with pytest.raises(DataError, match="differs from the tokenizer of"):
        show_targets(bundle_path, data, tokenizer=other)


@needs_shared
def test_real_chats_with_tools_have_the_tokens_that_transformers_gives(tmp_path):
    model = load(SHARED / "models/language/tiny_llama_int8.litertlm")
    model.save(tmp_path / "m.tflite")
    (tmp_path / "tokenizer.json").write_bytes(state_of(model).bundle.read_tokenizer())
    for name in "tokenizer_config.json", "chat_template.jinja":
        shutil.copyfile(SHARED / "faults/tools" / name, tmp_path / name)
    data = SHARED / "faults/tools/tools.jsonl"
    assert len(read_sequences(tmp_path / "m.tflite", data, tokenizer=tmp_path).ids) == 718
