"""Losses across a batch, against automatic differentiation of the same network."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from onert_train import BatchLoss, Data, GraphBuilder, Settings, SettingsError, load
from tests.support import ROOT, assert_close, constants, gradient_of, make_trainer, normal, require

autograd = require("autograd")
anp = require("autograd.numpy")
WEIGHTS = [normal(8, 6) / 3, normal(8), normal(5, 8) / 3, normal(5)]
X = normal(13, 6)
IDENTITIES = np.array([0, 1, 2, 0, 1, 2, 0, 0, 3, 1, 2, 4, 4])


def make_embedder(batch=1):
    b = GraphBuilder()
    hidden = b.op("TANH", b.op("FULLY_CONNECTED", b.input((batch, 6)), *WEIGHTS[:2]))
    return b.build(b.op("FULLY_CONNECTED", hidden, *WEIGHTS[2:]), format="tflite")


def supervised_contrastive(vectors, identities):
    units = vectors / anp.sqrt(anp.sum(vectors**2, axis=1, keepdims=True))
    terms = []
    for i, identity in enumerate(identities):
        others = np.arange(len(identities)) != i
        logits = anp.dot(units[others], units[i]) / 0.05
        if (positives := identities[others] == identity).any():
            terms.append(anp.log(anp.sum(anp.exp(logits))) - anp.mean(logits[positives]))
    return sum(terms) / len(terms)


def user_loss(outputs, targets):
    loss, gradient = autograd.value_and_grad(supervised_contrastive)(outputs[0], targets[0])
    return loss, [gradient]


def reference_loss(weights):
    hidden = anp.tanh(anp.dot(X, weights[0].T) + weights[1])
    return supervised_contrastive(anp.dot(hidden, weights[2].T) + weights[3], IDENTITIES)


@pytest.mark.parametrize("settings", [{"task": "embed"}, {"loss": BatchLoss(user_loss)}])
@pytest.mark.parametrize(
    ("threads", "batch", "lanes"), [(1, 1, 1), (2, 1, 3), (3, 4, 1), (1, 1, 13)]
)
def test_the_gradient_is_that_of_the_whole_batch(monkeypatch, settings, threads, batch, lanes):
    from onert_train.runtime import executable

    choose_plan = executable.choose_plan
    monkeypatch.setattr(
        executable,
        "choose_plan",
        lambda make_schedule, _, *rest: choose_plan(make_schedule, lanes * threads, *rest),
    )
    trainer = make_trainer(make_embedder(batch), X, IDENTITIES, threads=threads, **settings)
    assert trainer.plan.lanes <= lanes * threads
    gradients, total = gradient_of(trainer)
    loss, expected = autograd.value_and_grad(reference_loss)([w.astype(float) for w in WEIGHTS])
    assert total / len(X) == pytest.approx(loss, rel=1e-5)
    for actual, wanted in zip(gradients.values(), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


RANK_PROGRAM = """

from tests.training.test_batch_losses import *

model = make_embedder()

history = model.fit(
    Data(X, IDENTITIES, validation=Data(X[::-1], IDENTITIES)), learning_rate=0.01, optimizer="sgd",
    batch_size=11, epochs=2, distributed=True, task="embed"
)
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 0:
    model.save(sys.argv[1])
    print(history.epochs[-1].loss, history.epochs[-1].val_loss)
"""


def test_ranks_equal_one_process_with_uneven_and_empty_shares(tmp_path):
    mpiexec = require("mpiexec", program=True)
    losses = []
    for ranks in "13":
        command = [mpiexec, "-n", ranks, sys.executable, "-c", RANK_PROGRAM]
        process = subprocess.run(
            [*command, tmp_path / ranks], cwd=ROOT, capture_output=True, text=True, timeout=120
        )
        assert process.returncode == 0, process.stderr
        losses.append(list(map(float, process.stdout.split())))
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert_close(constants(load(tmp_path / "3")), constants(load(tmp_path / "1")))


def test_check_and_evaluate_take_a_batch_loss():
    data, settings = Data(X, IDENTITIES), Settings(loss=BatchLoss(user_loss))
    assert make_embedder().check(data, settings) < 1e-4
    assert make_embedder().evaluate(data, settings).loss == pytest.approx(
        reference_loss(WEIGHTS), 1e-4
    )
    history = make_embedder().fit(data, replace(settings, task="embed", epochs=20))
    assert history.after.loss < history.before.loss
    assert "recall_at_1" in history.after.metrics


def test_misuse_is_explained():
    per_sample = BatchLoss(lambda outputs, targets: (outputs[0][:, 0], outputs))
    with pytest.raises(SettingsError, match="one number for the whole batch"):
        make_embedder().fit(Data(X, IDENTITIES), loss=per_sample)
    with pytest.raises(SettingsError, match="--sample-weights"):
        make_embedder().fit(Data(X, IDENTITIES, sample_weights=np.ones(13)), task="embed")
