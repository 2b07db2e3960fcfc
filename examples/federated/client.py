"""A Flower client that trains a model file on data that stays with it."""

import argparse
import json

import numpy as np
from flwr.client import NumPyClient, start_client

import onert_train


class Client(NumPyClient):
    def __init__(self, model, data, output):
        self.model, self.output = onert_train.load(model), output
        self.x, self.y = (np.load(data)[name] for name in "xy")
        self.stepper = None

    def take_over(self, arrays, config):
        """The server fixes the recipe, the loss and the classes. In round 1 it has no weights."""
        recipe = json.loads(config["recipe"])
        self.targets = np.array([recipe["classes"].index(label) for label in self.y.tolist()])
        if not self.stepper:
            self.stepper = self.model.stepper(onert_train.Settings(**recipe["settings"]))
            self.stepper.step(self.x[:1], self.targets[:1], learning_rate=0)
        if arrays:
            self.stepper.set_weights(dict(zip(self.stepper.weights(), arrays, strict=True)))
        return recipe

    def fit(self, arrays, config):
        recipe, rng = self.take_over(arrays, config), np.random.default_rng(config["round"])
        for _ in range(recipe["steps"]):
            rows = rng.permutation(len(self.x))[: recipe["batch_size"]]
            self.stepper.step(self.x[rows], self.targets[rows])
        return list(self.stepper.weights().values()), len(self.x), {}

    def evaluate(self, arrays, config):
        loss = self.take_over(arrays, config)["settings"]["loss"]
        self.model.save(self.output)
        data = onert_train.Data(self.x, self.targets)
        return self.model.evaluate(data, onert_train.Settings(loss=loss)).loss, len(self.x), {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "data", "output":
        parser.add_argument(name)
    parser.add_argument("--server", default="127.0.0.1:8080")
    given = parser.parse_args()
    client = Client(given.model, given.data, given.output).to_client()
    start_client(server_address=given.server, client=client, max_retries=20, max_wait_time=60)
