"""The `generate` command's input, output and tools."""

import errno
import io
import json
import sys

import pytest

from tests.builders.language_models import CHAT_TEMPLATE, write_bundle


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + CHAT_TEMPLATE
    return write_bundle(tmp_path_factory.mktemp("language") / "m.litertlm", template=template)


def test_a_closed_standard_input_gets_a_message(cli, bundle, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)  # As Python sets it.
    assert "Give the text with --prompt" in cli("generate", bundle, status=2).err
    cli("generate", bundle, "--prompt", "a", "--max-tokens", 1)


def test_a_closed_standard_output_gets_a_message(cli, bundle, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        error = cli("generate", bundle, "--prompt", "a", status=2).err
    assert "Standard output is closed" in error


def test_standard_input_that_is_not_text_gets_a_message(cli, bundle, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9"), "utf-8"))
    assert "Cannot read the prompt" in cli("generate", bundle, status=2).err


def test_tools_reach_the_template(cli, bundle, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "freeze"}] * 50))
    error = cli("generate", bundle, "--prompt", "a", "--tools", "tools.json", status=1).err
    assert "the prompt has 55 tokens" in error


def test_a_full_disk_behind_standard_output_is_named(cli, bundle, monkeypatch):
    monkeypatch.setattr("onert_train.commands.generate.print_stream", raise_disk_full)
    error = cli("generate", bundle, "--prompt", "a", status=1).err
    assert "cannot write to standard output: No space" in error
