"""Comparison with reference results that were recorded from upstream, in shared/upstream."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder, load
from onert_train.circle.training_info import read_training_info
from onert_train.graph.ir import Graph, Operation, Tensor
from onert_train.graph.ops import OP_DEFS
from onert_train.graph.ops.base import Call
from onert_train.graph.ops.site import Site
from onert_train.graph.value import constant
from onert_train.kernels.backend import NUMPY
from onert_train.tasks.losses.builtin import LOSSES
from onert_train.upstream.checkpoint import split_sections
from onert_train.upstream.tensor_order import compute_checkpoint_order
from tests.support import SHARED, constants, needs_shared

pytestmark = needs_shared
REFERENCE = json.loads((SHARED / "upstream/cases.json").read_text()) if SHARED.is_dir() else {}
CASES = {case["id"]: case for case in REFERENCE.get("cases", ())}
KERNEL_CASES = REFERENCE.get("kernel_cases", ())
# The numbers that upstream's command line takes for these choices.
FLAG_VALUES = {
    "sgd": 1,
    "adam": 2,
    "mean_squared_error": 1,
    "categorical_crossentropy": 2,
    "sum_over_batch_size": 1,
    "sum": 2,
}


def write_case(case):
    """Write a case's model and raw files. Return its command line, and tensor indices by name."""
    b = GraphBuilder()
    indices = {}
    producers = {name: op for op in case["operators"] for name in op["outputs"]}
    for tensor in case["tensors"]:
        name = tensor["name"]
        if name in case["graph_inputs"]:
            indices[name] = b.input(tensor["shape"])
        elif name not in producers:
            values = np.resize(tensor.get("data", tensor.get("fill")), tensor["shape"])
            indices[name] = b.constant(values, tensor["dtype"])
    for name, op in producers.items():
        inputs = [indices[input_name] if input_name else None for input_name in op["inputs"]]
        indices[name] = b.op(op["op"], *inputs, **op["options"])
    b.build(indices[case["graph_outputs"][0]]).save("m.circle")

    for file_name in "inputs", "targets":
        by_tensor = zip(*(step[file_name] for step in case["steps"]), strict=True)
        np.concatenate([np.ravel(steps) for steps in by_tensor]).astype("<f4").tofile(file_name)

    train = case["train"]
    arguments = ["m.circle", "--load_input:raw", "inputs", "--load_expected:raw", "targets"]
    for name in "optimizer", "loss", "learning_rate", "batch_size", "num_of_trainable_ops":
        arguments += [f"--{name}", FLAG_VALUES.get(train[name], train[name])]
    arguments += ["--loss_reduction_type", FLAG_VALUES[train["reduction"]]]
    arguments += ["--epoch", train["epochs"]]
    return arguments, indices


@pytest.mark.parametrize("name", CASES)
def test_training_runs(cli, name, backend):
    case = CASES[name]
    arguments, indices = write_case(case)
    output = cli(*arguments, "--backend", backend, "--export_circle", "out.circle").out
    losses = [float(loss) for loss in re.findall(r" - loss: \[0\] (\S+)", output)]
    if case.get("matches_exact_gradient") is False:
        # Upstream's gradient is not exact here, so ours must differ and pass the gradient check.
        assert losses != pytest.approx(case["expected_loss_per_epoch"], abs=1e-3)
        loss_flag = FLAG_VALUES[case["train"]["loss"]]
        assert "Passed" in cli("check", "m.circle", "--loss", loss_flag).out
        return
    assert losses == pytest.approx(case["expected_loss_per_epoch"], abs=1e-3)
    weights = constants(load("out.circle"))
    for tensor_name, expected in case.get("expected_final_weights", {}).items():
        np.testing.assert_allclose(weights[indices[tensor_name]].ravel(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "case", [case for case in KERNEL_CASES if "pred" in case], ids=lambda case: case["kind"]
)
def test_loss_kernels(case):
    shape = (case["shape"][0], 1, -1, 1)
    predictions = np.reshape(case["pred"], shape).astype(np.float64)
    targets = np.reshape(case["target"], shape).astype(np.float64)
    gradient = np.empty_like(predictions)
    if case["kind"] == "cce_probabilities":
        # Our loss takes logits and normalizes them, but upstream's rows need not sum to 1.
        row_sums = predictions.sum(axis=2, keepdims=True)
        target_sums = targets.sum(axis=2, keepdims=True)
        probabilities = np.maximum(predictions, 1e-20)
        losses = LOSSES["cce"].softmax(np.log(probabilities), targets, gradient)
        losses = losses - target_sums * np.log(row_sums)
        gradient = (gradient - target_sums * probabilities / row_sums) / probabilities
    else:
        definition = LOSSES[case["kind"][:3]]
        losses = (definition.plain or definition.softmax)(predictions, targets, gradient)
    np.testing.assert_allclose(losses.mean(axis=(1, 2, 3)), case["per_sample_loss"], atol=1e-4)
    for reduction, expected in case["grad"].items():
        divisor = losses[0].size * (1 if reduction == "sum" else len(predictions))
        np.testing.assert_allclose(gradient.ravel() / divisor, expected, atol=1e-4)


@pytest.mark.parametrize(
    "case", [case for case in KERNEL_CASES if "pred" not in case], ids=lambda case: case["kind"]
)
def test_padding_and_pooling_kernels(case):
    inputs = [constant(np.float32(case["input"]).reshape(case["input_shape"]))]
    if case["kind"] == "pad":
        kind = "PADV2"
        options = {}
        inputs.append(constant(np.int32(case["paddings"])))
        inputs.append(constant(np.array(case["value"], np.float32)))
    else:
        kind = case["kind"].split("_")[0].upper() + "_POOL_2D"
        options = {"padding": "VALID", "filter_h": case["filter"], "filter_w": case["filter"]}
    op = OP_DEFS[kind].build(Site(kind, inputs, options, []))
    dy = np.float32(case["output_grad"]).reshape(1, *op.outputs[0].shape)
    call = Call(
        NUMPY,
        [value.data for value in inputs],
        [np.empty_like(dy)],
        [dy],
        [np.empty_like(inputs[0].data)],
    )
    op.forward(call)
    op.backward(call)
    np.testing.assert_allclose(call.y.ravel(), case["output"], atol=1e-4)
    np.testing.assert_allclose(call.dx.ravel(), case["input_grad"], atol=1e-4)


@pytest.mark.parametrize(
    "case",
    REFERENCE.get("checkpoint_order_vectors", ()),
    ids=lambda case: str(case["tensor_count"]),
)
def test_checkpoint_orders(case):
    constant_indices = set(case["constant_tensors"])
    indices = range(case["tensor_count"])
    tensors = tuple(
        Tensor("", (), np.dtype("f4"), np.zeros(()) if index in constant_indices else None)
        for index in indices
    )
    used = tuple(index for index in indices if index not in case["unused_tensors"])
    operations = (Operation(0, "ADD_N", used, ()),)
    graph = Graph(tensors, operations, tuple(case["graph_inputs"]), (case["graph_output"],))
    assert compute_checkpoint_order(graph) == case["checkpoint_order"]


def read_section_floats(checkpoint):
    sections, _ = split_sections(checkpoint)
    return [np.frombuffer(b"".join(blobs), "<f4") for blobs in sections]


@pytest.mark.parametrize(
    "file", REFERENCE.get("checkpoint_files", ()), ids=lambda file: file["case"]
)
def test_checkpoint_files(cli, file):
    expected = bytes.fromhex(file["hex"])
    arguments, _ = write_case(CASES[file["case"]])
    cli(*arguments, "--export_checkpoint", "ours")
    actual = Path("ours").read_bytes()
    assert (len(actual), actual[:28], actual[-8:]) == (len(expected), expected[:28], expected[-8:])
    sections = zip(read_section_floats(actual), read_section_floats(expected), strict=True)
    for actual_values, expected_values in sections:
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-4)

    Path("upstream").write_bytes(expected)
    cli(*arguments, "--epoch", 0, "--checkpoint", "upstream", "--export_checkpoint", "again")
    assert Path("again").read_bytes() == expected


@pytest.mark.parametrize(
    "case", REFERENCE.get("circle_training_buffers", ()), ids=lambda case: case["optimizer"]
)
def test_circle_training_metadata(case):
    info = read_training_info(bytes.fromhex(case["hex"]))
    loss_names = {"CATEGORICAL_CROSSENTROPY": "cce", "MEAN_SQUARED_ERROR": "mse"}
    assert info.optimizer == case["optimizer"].lower()
    assert info.loss == loss_names[case["lossfn"]]
    assert info.reduction == case["loss_reduction_type"].lower()
    assert info.learning_rate == case["learning_rate"]
    assert info.batch_size == case["batch_size"]
    assert list(info.trainable_ops) == case["trainable_ops"]
