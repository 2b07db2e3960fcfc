"""A Flower client that trains a model file on local data."""

import argparse
import hashlib
import json

import numpy as np
from flwr.client import NumPyClient, start_client

import onert_train


class Client(NumPyClient):
    """Trains for a few steps in each round, and saves the averaged model to `output`."""

    def __init__(self, model, data, output):
        self.model = onert_train.load(model)
        self.output = output
        self.model_hash = hashlib.sha256(self.model.to_bytes()).hexdigest()
        self.x, self.y = (np.load(data)[name] for name in "xy")
        self.stepper = None

    def apply_server_state(self, arrays, config):
        """Load the server's weights, of which round 1 has none, and return its recipe.

        The recipe fixes the settings, the loss and the classes for all clients.
        """
        recipe = json.loads(config["recipe"])
        if not self.stepper:
            self.data = onert_train.Data(self.x, self.y, **recipe["data"])
            settings = onert_train.Settings(**recipe["settings"])
            self.stepper = self.model.stepper(settings, onert_train.ProgressBar())
            # This step changes no weight. It validates all samples and compiles the model.
            self.stepper.step(self.data, learning_rate=0)
        if arrays:
            self.stepper.set_weights(dict(zip(self.stepper.weights(), arrays, strict=True)))
        return recipe

    def fit(self, arrays, config):
        recipe = self.apply_server_state(arrays, config)
        rng = np.random.default_rng(config["round"])
        for _ in range(recipe["steps"]):
            rows = rng.permutation(len(self.x))[: recipe["batch_size"]]
            self.stepper.step(self.x[rows], self.y[rows])
        return list(self.stepper.weights().values()), len(self.x), {"origin": self.model_hash}

    def evaluate(self, arrays, config):
        loss = self.apply_server_state(arrays, config)["settings"]["loss"]
        self.model.save(self.output)
        evaluation = self.model.evaluate(self.data, onert_train.Settings(loss=loss))
        return evaluation.loss, len(self.x), {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "data", "output":
        parser.add_argument(name)
    parser.add_argument("--server", default="127.0.0.1:8080")
    arguments = parser.parse_args()
    client = Client(arguments.model, arguments.data, arguments.output).to_client()
    start_client(server_address=arguments.server, client=client, max_retries=20, max_wait_time=60)
