"""Reading and writing the LiteRT-LM bundle around a language model."""

import numpy as np
import pytest

from onert_train import DataError, ModelError, Settings, WriteError, load
from tests.builders.language_models import make_kv_cache_model
from tests.support import require

# Offsets in the first bytes of a bundle.
MAJOR_VERSION_OFFSET = 8
HEADER_END_FIELD = slice(24, 32)


def replace_byte(content, offset, value):
    return content[:offset] + bytes([value]) + content[offset + 1 :]


def test_training_changes_only_the_model_section(folder):
    original = (folder / "m.litertlm").read_bytes()
    model = load(folder / "m.litertlm")
    assert model.to_bytes() == original
    model.fit(folder / "c.jsonl", Settings(epochs=2, batch_size=2, learning_rate=0.01))
    model.save(folder / "bare.tflite")
    trained_section = (folder / "bare.tflite").read_bytes()
    assert model.to_bytes() == original.replace(make_kv_cache_model(bits=8), trained_section)
    assert model.to_bytes() != original
    with pytest.raises(WriteError, match="is no bundle"):
        load(make_kv_cache_model()).save(folder / "other.litertlm")


def test_sections_move_when_the_model_grows(folder):
    model = load(folder / "m.litertlm")
    answer = model.generate("a b", max_tokens=4)
    model.dequantize()
    path = folder / "float.litertlm"
    model.save(path)
    require("litert_lm_builder").unpack_litertlm_file(str(path), str(folder / "sections"))
    (section,) = (folder / "sections").glob("*.tflite")
    assert len(section.read_bytes()) > 2 * len(make_kv_cache_model(bits=8))
    assert load(section).weights()
    assert load(path).generate("a b", max_tokens=4) == answer


def test_damaged_bundle_is_refused_or_harmless(folder):
    content = (folder / "m.litertlm").read_bytes()
    for size in 9, 40, 200, 20_000, len(content) - 200:
        with pytest.raises(ModelError, match="damaged or cut short"):
            load(content[:size])
    with pytest.raises(ModelError, match="has format 2"):
        load(replace_byte(content, MAJOR_VERSION_OFFSET, 2))
    with pytest.raises(ModelError, match=r"its tokenizer is (damaged|cut short)"):
        load(content[:-20] + bytes(20)).generate("a")

    header_end = int.from_bytes(content[HEADER_END_FIELD], "little")
    num_refused = 0
    for offset in np.random.default_rng(0).integers(MAJOR_VERSION_OFFSET, header_end, 60):
        try:
            load(replace_byte(content, offset, 0xFF)).generate("a", max_tokens=1)
        except (ModelError, DataError):
            num_refused += 1
    assert num_refused > 5
