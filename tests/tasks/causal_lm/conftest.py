import pytest

from tests.builders.language_models import make_kv_cache_model, write_bundle, write_chats


@pytest.fixture
def folder(tmp_path):
    """A folder with an int8 bundle, m.litertlm, and chats to train it on, c.jsonl."""
    write_bundle(tmp_path / "m.litertlm", make_kv_cache_model(bits=8))
    write_chats(tmp_path / "c.jsonl")
    return tmp_path
