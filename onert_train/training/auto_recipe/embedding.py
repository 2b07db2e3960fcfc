"""Lowers the learning rate of a pretrained embedding, so that it stays good on new identities."""

import numpy as np

from ..run import Run
from . import constants


def choose_embedding_factor(run: Run) -> float:
    """Return the factor on the learning rate. The better the embedding is, the more it can lose."""
    setup = run.setup
    if any(feed.column.texts for feed in setup.training.inputs):
        return min(constants.EMBEDDING_LR_FACTORS)
    samples = setup.training.random_subset(constants.EMBEDDING_PROBE_SAMPLES, run.config.seed)
    skill = setup.task.objectives[0].estimate_skill(run.evaluator.evaluate(samples))
    log_factors = np.log(constants.EMBEDDING_LR_FACTORS)
    return float(np.exp(np.interp(skill, constants.EMBEDDING_SKILLS, log_factors)))
