"""Paths, command-line options and subprocess helpers that the benchmarks share."""

import argparse
import csv
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

from onert_train.kernels.backend import load_backend
from onert_train.machine import count_usable_cores

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
ONERT_TRAIN = (sys.executable, "-m", "onert_train")


def describe_processor() -> str:
    """Return the processor's name and family on Linux, its cores, and the kernels that it runs."""
    info = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = f"{info.get('model name')}, family {info.get('cpu family')}"
    return f"{name}; {count_usable_cores()} cores; {load_backend('auto').description}"


def time_command(*command: object, stdout: IO[str] | int = subprocess.DEVNULL) -> float:
    """Run a command and return how many seconds it took."""
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=stdout)
    return time.perf_counter() - start


def time_training(model: Path, data: Path, output: Path, *flags: object) -> float:
    """Run `onert-train`, save what it prints beside `output`, and return the seconds it took."""
    with output.with_suffix(".log").open("w") as log:
        return time_command(*ONERT_TRAIN, model, "--data", data, "-o", output, *flags, stdout=log)


def time_epochs(*arguments: object, output: Path) -> tuple[list[tuple[float, dict]], float]:
    """Run `onert-train` with these arguments, and save what it prints beside `output`.

    Return each epoch's line of `--log` with the seconds until it appeared, and the total seconds.
    """
    log = output.with_suffix(".jsonl")
    log.write_text("")
    command = [*ONERT_TRAIN, *map(str, arguments), "-o", output, "--log", log]
    moments: list[float] = []
    start = time.perf_counter()
    with output.with_suffix(".log").open("w") as screen:
        process = subprocess.Popen(command, stdout=screen)
        has_ended = False
        while not has_ended:
            time.sleep(0.2)
            has_ended = process.poll() is not None
            count = log.read_text().count('"val_loss"')
            moments += [time.perf_counter() - start] * (count - len(moments))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    epochs = [json.loads(line) for line in log.read_text().splitlines() if '"val_loss"' in line]
    return list(zip(moments, epochs, strict=True)), time.perf_counter() - start


def run_example(script: str, *arguments: object) -> None:
    subprocess.run([sys.executable, ROOT / "examples" / script, *map(str, arguments)], check=True)


def read_banking77(shared: Path, split: str) -> list[tuple[str, str]]:
    """Return the texts and intents of Banking77's "train" or "test" split."""
    with (shared / f"data/banking77/{split}.csv").open(newline="") as file:
        _header, *rows = csv.reader(file)
    return [(text, intent) for text, intent in rows]


def add_shared_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shared", type=Path, default=SHARED, help="the folder that holds models/ and data/"
    )


def add_models_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=Path,
        default=SHARED / "models",
        help="the folder that holds converted/ and public/",
    )
