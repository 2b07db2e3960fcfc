"""What is too large is refused before it costs memory, which is what would take the time."""

import tracemalloc
from contextlib import contextmanager

import flatbuffers
import numpy as np
import pytest

from onert_train import Error, GraphBuilder, ModelError, Settings, load
from tests.support import dense


@contextmanager
def allocating_at_most(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def table(builder, fields):
    builder.StartObject(max(fields, default=0) + 1)
    for slot, offset in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    return builder.EndObject()


def repeated(builder, item, count):
    """A list whose entries all point at one table."""
    builder.Prep(4, 0)
    distances = builder.Offset() - item + 4 * np.arange(count, 0, -1)
    return builder.CreateNumpyVector(distances.astype(np.uint32))


def crowded(slot, count, in_subgraph=True, fields=lambda builder: {}, padding=0):
    builder = flatbuffers.Builder(4 * count + padding + 1024)
    builder.CreateNumpyVector(np.zeros(padding, np.uint8))
    lists = {slot: repeated(builder, table(builder, fields(builder)), count)}
    if in_subgraph:
        lists = {2: repeated(builder, table(builder, lists), 1)}
    builder.Finish(table(builder, lists), b"TFL3")
    return bytes(builder.Output())


def long_inputs(builder):
    return {1: builder.CreateNumpyVector(np.zeros(50_000, np.int32))}


def long_name(builder):
    return {3: builder.CreateString("n" * 200_000)}


CROWDS = {
    "tensors": (lambda: crowded(0, 1_000_001), "1,000,001 tensors; the limit is 1,000,000"),
    "tensors with room": (lambda: crowded(0, 1_000_001, padding=8 << 20), "1,000,001 tensors"),
    "operators": (lambda: crowded(3, 500_001), "500,001 operators; the limit is 500,000"),
    "buffers": (lambda: crowded(4, 2_000_001, False), "2,000,001 buffers"),
    "one tensor many times": (lambda: crowded(0, 1_000_000), "than it has room for"),
    "subgraphs": (lambda: crowded(2, 1_000_000, False), "than it has room for"),
    "shared inputs": (lambda: crowded(3, 1000, fields=long_inputs), "than it has room for"),
    "shared names": (lambda: crowded(0, 1000, fields=long_name), "than it has room for"),
}


@pytest.mark.parametrize("name", CROWDS)
def test_a_crowded_file_is_refused_before_its_tables_are_read(name):
    make, message = CROWDS[name]
    content = make()
    with allocating_at_most(2), pytest.raises(ModelError, match=message):
        load(content)


def huge(where):
    """33 tensors of 8 GB at once are beyond the limit on any machine."""
    b, size = GraphBuilder(), 2**31 - 1
    if where == "output":
        x = b.op("TILE", dense(b, b.input((1, 2)), 1), [1, size])
    else:
        x = b.op(
            "MUL", wide := b.input((1, size)), dense(b, b.op("MEAN", wide, [1], keep_dims=True), 1)
        )
    x = b.op("ADD_N", *(b.op("TANH", x) for _ in range(33)))
    if where == "classes":
        return b.build(b.op("SOFTMAX", x))
    return b.build(b.op("MEAN", x, [1], keep_dims=True) if where == "input" else x)


@pytest.mark.parametrize("call", ["fit", "check"])
@pytest.mark.parametrize("where", ["input", "output", "classes"])
def test_a_smoke_run_past_the_memory_is_refused_before_a_sample_is_drawn(where, call):
    model = huge(where)
    with allocating_at_most(16), pytest.raises(Error, match="of memory; the limit here is"):
        getattr(model, call)(None, Settings())


def test_the_command_line_refuses_it_as_early(cli):
    huge("input").save("m.circle")
    with allocating_at_most(32):
        assert "of memory; the limit here is" in cli("m.circle", status=1).err
