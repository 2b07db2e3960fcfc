"""Helpers that several tests of the transforms share."""

from onert_train import Data, Settings
from tests.support import (
    changed,
    constants,
    require,
)


def train_and_list_changes(model, data, **settings):
    """Train briefly, and return the indices of the constants that changed."""
    before = constants(model)
    model.fit(Data(*data), Settings(**{"learning_rate": 0.01, "epochs": 2, **settings}))
    return changed(before, model)


def run_signature(model, x):
    """Run the model's signature in LiteRT, and return the outputs in the order of their names."""
    litert = require("ai_edge_litert.interpreter")
    results = litert.Interpreter(model_content=model.to_bytes()).get_signature_runner()(x0=x)
    return [results[name] for name in sorted(results)]
