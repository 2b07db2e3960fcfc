"""A file that describes too many tables or too much data is refused before it costs memory."""

import flatbuffers
import numpy as np
import pytest

from onert_train import ModelError, load
from tests.allocation import assert_allocates_under

# Slots of Model, SubGraph, Operator and Tensor tables.
SUBGRAPHS = 2
BUFFERS = 4
TENSORS = 0
OPERATORS = 3
INPUTS = 1
NAME = 3


def add_table(builder, offsets_by_slot):
    builder.StartObject(max(offsets_by_slot, default=0) + 1)
    for slot, offset in offsets_by_slot.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    return builder.EndObject()


def add_repeated(builder, table, count):
    """Add a vector whose entries all point to one table."""
    builder.Prep(4, 0)
    distances = builder.Offset() - table + 4 * np.arange(count, 0, -1)
    return builder.CreateNumpyVector(distances.astype(np.uint32))


def build_file(slot, count, in_subgraph=True, add_fields=lambda builder: {}, padding=0):
    """Return a file that lists one table `count` times, in a slot of a subgraph or of the root."""
    builder = flatbuffers.Builder(4 * count + padding + 1024)
    builder.CreateNumpyVector(np.zeros(padding, np.uint8))
    fields = {slot: add_repeated(builder, add_table(builder, add_fields(builder)), count)}
    if in_subgraph:
        fields = {SUBGRAPHS: add_repeated(builder, add_table(builder, fields), 1)}
    builder.Finish(add_table(builder, fields), b"TFL3")
    return bytes(builder.Output())


def add_long_inputs(builder):
    return {INPUTS: builder.CreateNumpyVector(np.zeros(50_000, np.int32))}


def add_long_name(builder):
    return {NAME: builder.CreateString("n" * 200_000)}


NO_ROOM = "than it has room for"
CASES = {
    "tensors": (
        lambda: build_file(TENSORS, 1_000_001),
        "1,000,001 tensors; the limit is 1,000,000",
    ),
    "tensors in a large file": (
        lambda: build_file(TENSORS, 1_000_001, padding=8 << 20),
        "1,000,001 tensors",
    ),
    "operators": (
        lambda: build_file(OPERATORS, 500_001),
        "500,001 operators; the limit is 500,000",
    ),
    "buffers": (lambda: build_file(BUFFERS, 2_000_001, in_subgraph=False), "2,000,001 buffers"),
    "one tensor many times": (lambda: build_file(TENSORS, 1_000_000), NO_ROOM),
    "subgraphs": (lambda: build_file(SUBGRAPHS, 1_000_000, in_subgraph=False), NO_ROOM),
    "shared inputs": (lambda: build_file(OPERATORS, 1000, add_fields=add_long_inputs), NO_ROOM),
    "shared names": (lambda: build_file(TENSORS, 1000, add_fields=add_long_name), NO_ROOM),
}


@pytest.mark.parametrize("name", CASES)
def test_an_oversized_file_is_refused_before_its_tables_are_read(name):
    build, message = CASES[name]
    content = build()
    with assert_allocates_under(2), pytest.raises(ModelError, match=message):
        load(content)
