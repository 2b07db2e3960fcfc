"""A Flower client that trains a model file on data that stays with it."""

import argparse
import hashlib
import json

import numpy as np
from flwr.client import NumPyClient, start_client

import onert_train


class Client(NumPyClient):
    def __init__(self, model, data, output):
        self.model, self.output = onert_train.load(model), output
        self.origin = hashlib.sha256(self.model.to_bytes()).hexdigest()
        self.x, self.y = (np.load(data)[name] for name in "xy")
        self.stepper = None

    def take_over(self, arrays, config):
        """The server fixes the recipe, the loss and the classes. In round 1 it has no weights."""
        recipe = json.loads(config["recipe"])
        if not self.stepper:
            self.data = onert_train.Data(self.x, self.y, **recipe["data"])
            settings = onert_train.Settings(**recipe["settings"])
            self.stepper = self.model.stepper(settings, onert_train.ProgressBar())
            self.stepper.step(self.data, learning_rate=0)  # It checks all samples, and plans.
        if arrays:
            self.stepper.set_weights(dict(zip(self.stepper.weights(), arrays, strict=True)))
        return recipe

    def fit(self, arrays, config):
        recipe, rng = self.take_over(arrays, config), np.random.default_rng(config["round"])
        for _ in range(recipe["steps"]):
            rows = rng.permutation(len(self.x))[: recipe["batch_size"]]
            self.stepper.step(self.x[rows], self.y[rows])
        return list(self.stepper.weights().values()), len(self.x), {"origin": self.origin}

    def evaluate(self, arrays, config):
        loss = self.take_over(arrays, config)["settings"]["loss"]
        self.model.save(self.output)
        return self.model.evaluate(self.data, onert_train.Settings(loss=loss)).loss, len(self.x), {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "data", "output":
        parser.add_argument(name)
    parser.add_argument("--server", default="127.0.0.1:8080")
    given = parser.parse_args()
    client = Client(given.model, given.data, given.output).to_client()
    start_client(server_address=given.server, client=client, max_retries=20, max_wait_time=60)
