"""A Flower server that averages what its clients have learned. It needs no model and no data."""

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
given = parser.parse_args()


def config(number):
    return {"recipe": given.recipe.read_text(), "round": number}


def stop(reason):
    print(f"The rounds end: {reason}.", file=sys.stderr, flush=True)
    os._exit(1)  # Flower's threads would wait for the clients forever.


class CheckedAverage(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        if failures:
            stop(f"{len(failures)} of the clients failed; their own output says why")
        origins = {client.cid: result.metrics["origin"][:12] for client, result in results}
        if len(set(origins.values())) > 1:
            stop(f"the clients started from different files, by their SHA-256: {origins}")
        return super().aggregate_fit(server_round, results, failures)


strategy = CheckedAverage(
    min_fit_clients=given.clients,
    min_evaluate_clients=given.clients,
    min_available_clients=given.clients,
    on_fit_config_fn=config,
    on_evaluate_config_fn=config,
    accept_failures=False,
    # All start from the same file and seed, so they have the same weights already.
    initial_parameters=ndarrays_to_parameters([]),
)
start_server(server_address=given.address, config=ServerConfig(given.rounds), strategy=strategy)
