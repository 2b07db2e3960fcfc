"""Whole commands: start-up time, the frozen front's cache, and two MPI ranks."""

import argparse
import json
import statistics
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from .models import ROOT, find_model, run_example

SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = SCRIPTS / "onert-train"


def seconds(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - started


def step_times(folder: Path, *command: object) -> list[float]:
    seconds(*command, "--learning-rate", 1e-4, "--report", folder / "report.json")
    return [
        epoch["ms_per_step"] for epoch in json.loads((folder / "report.json").read_text())["epochs"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        type=Path,
        default=ROOT.parent / "shared/models",
        help="the folder of converted/ and public/",
    )
    models = parser.parse_args().models
    for title, *arguments in (
        ("--help", "--help"),
        ("smoke run", models / "converted/keras_mlp.tflite", "--epochs", 1),
    ):
        print(f"{title}: {statistics.median(seconds(COMMAND, *arguments) for _ in range(7)):.2f} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_example(
            "mobilenetv2/prepare_data.py", folder, "--pictures", "--train", 1000, "--test", 10
        )
        for model in sorted(models.glob("public/mobilenet_*.tflite")):
            options = (
                "--data",
                folder / "train",
                "--num-classes",
                10,
                "--train-last",
                1,
                "--epochs",
                4,
            )
            first, *later = step_times(folder, COMMAND, model, *options)
            print(
                f"head of {model.stem}: {first:.1f} ms a step at first, then "
                f"{statistics.median(later):.2f}"
            )

        run = (
            COMMAND,
            find_model("mobilenetv2", models, folder),
            "--batch-size",
            8,
            "--epochs",
            6,
            "--threads",
            1,
        )
        launches = {"1 rank": run, "2 ranks": (SCRIPTS / "mpiexec", "-n", 2, *run, "--distributed")}
        for title, command in launches.items():
            print(
                f"MobileNetV2, batch 8, {title} of one thread: "
                f"{statistics.median(step_times(folder, *command)[1:]):.0f} ms a step"
            )


if __name__ == "__main__":
    main()
