"""Advice works when it is followed."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder, ModelError, Settings
from tests.faults.number_types import converted, graph_of
from tests.support import changed, constants, dense, normal

STEP = Settings(epochs=1, batch_size=2, learning_rate=0.01)


def picking(b, scores, values):
    return b.op("GATHER", values, b.op("ARG_MAX", scores, [1], output_type=2), axis=1)


def pose_network(b, x):
    """As MoveNet: heads that only choose places lie between those that give the results."""
    body, picked = dense(b, x, 4, name="learns/body"), []
    for i in range(3):
        scores = dense(b, dense(b, body, 4, 10 + i), 4, 20 + i)
        picked.append(picking(b, scores, dense(b, body, 4, 30 + i, name=f"learns/{i}")))
    return b.op("CONCATENATION", *picked, axis=1)


def tied(b, x):
    """One layer that only chooses shares its bias with one that learns."""
    bias = b.constant(normal(4))
    scores = b.op("FULLY_CONNECTED", x, normal(4, 4), bias)
    values = b.op("FULLY_CONNECTED", x, normal(4, 4, seed=1), bias)
    return dense(b, picking(b, scores, dense(b, values, 4, name="learns/a")), 2, name="learns/b")


def masking(b, x):
    mask = b.op("CAST", b.op("GREATER", x, dense(b, x, 4)), dtype=np.float32)
    rounded = b.op("FLOOR", dense(b, dense(b, mask, 4, 1), 4, 2))
    return dense(b, b.op("ADD", rounded, x), 2, 3, name="learns/last")


def built(network, kind="float32"):
    b = GraphBuilder()
    return converted(b.build(network(b, b.input((1, 4)))), kind, None)


def advice(model, settings, flag):
    with pytest.raises(ModelError, match="no gradient passes") as refusal:
        model.fit(None, settings)
    found = re.search(rf"{flag} ([\w,-]+)", str(refusal.value))
    return found and found[1]


@pytest.mark.parametrize(
    "choice", [{}, {"train_bias_only": True}, {"lora_rank": 1}, {"add_bias": True}], ids=str
)
@pytest.mark.parametrize("kind", ["float32", "float16"])
@pytest.mark.parametrize("network", [pose_network, masking])
def test_the_advised_freeze_trains_all_that_can_learn(network, kind, choice):
    model, settings = built(network, kind), replace(STEP, **choice)
    before, graph = constants(model), graph_of(model)
    model.fit(None, replace(settings, freeze=advice(model, settings, "--freeze")))
    readers = [op for i in changed(before, model) for op, _ in graph.consumers[i]]
    if kind == "float16":
        readers = [graph.consumers[op.outputs[0]][0][0] for op in readers]
    names = {tensor.name for tensor in graph.tensors if tensor.name.startswith("learns")}
    assert {graph.tensors[op.outputs[0]].name for op in readers} == names


def test_it_spares_layers_that_share_a_constant_with_a_blocked_one():
    model = built(tied)
    history = model.fit(None, replace(STEP, freeze=advice(model, STEP, "--freeze")))
    assert history.info.trained_parameters == 16 + 20 + 4


@pytest.mark.parametrize("network", [pose_network, tied, masking])
def test_the_advised_loss_trains(network):
    model = built(network)
    before = constants(model)
    model.fit(None, replace(STEP, loss_at=advice(model, STEP, "--loss-at")))
    assert changed(before, model)


def test_no_freeze_is_advised_that_would_leave_nothing():
    model = built(lambda b, x: picking(b, dense(b, x, 4), x))
    assert advice(model, STEP, "--freeze") is None


def test_the_command_line_takes_it_beside_the_users_own(cli):
    built(pose_network).save("m.tflite")
    command = "m.tflite", "--epochs", 1, "--learning-rate", 0.01, "--freeze", 0
    spans = re.search(r"--freeze\s+([\d,-]+)", cli(*command, status=1).err)[1]
    cli(*command, "--freeze", spans, "--report", "run.json")
    assert re.search(r'"trained_parameters": 60\b', Path("run.json").read_text())
