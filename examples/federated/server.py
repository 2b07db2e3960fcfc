"""A Flower server that averages its clients' weights (FedAvg). It needs no model and no data."""

import argparse
import os
import sys
from pathlib import Path

from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe", type=Path)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--address", default="127.0.0.1:8080")
arguments = parser.parse_args()


def make_round_config(number):
    return {"recipe": arguments.recipe.read_text(), "round": number}


def stop(reason):
    print(f"Training stopped: {reason}.", file=sys.stderr, flush=True)
    os._exit(1)  # Flower's threads would wait for the clients forever.


class CheckedFedAvg(FedAvg):
    """FedAvg that stops if a client fails, or if the clients started from different models."""

    def aggregate_fit(self, server_round, results, failures):
        if failures:
            stop(f"{len(failures)} of the clients failed; their own output says why")
        model_hashes = {client.cid: result.metrics["origin"][:12] for client, result in results}
        if len(set(model_hashes.values())) > 1:
            stop(f"the clients started from different files, by their SHA-256: {model_hashes}")
        return super().aggregate_fit(server_round, results, failures)


strategy = CheckedFedAvg(
    min_fit_clients=arguments.clients,
    min_evaluate_clients=arguments.clients,
    min_available_clients=arguments.clients,
    on_fit_config_fn=make_round_config,
    on_evaluate_config_fn=make_round_config,
    accept_failures=False,
    # All clients start from the same file and seed, so their weights are already equal.
    initial_parameters=ndarrays_to_parameters([]),
)
start_server(
    server_address=arguments.address, config=ServerConfig(arguments.rounds), strategy=strategy
)
