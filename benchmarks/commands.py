"""Times of whole commands: start-up, training a head on cached features, and two MPI ranks."""

import argparse
import json
import statistics
import sysconfig
import tempfile
from pathlib import Path

from .common import add_models_option, run_example, time_command
from .models import find_model

SCRIPTS = Path(sysconfig.get_path("scripts"))
COMMAND = SCRIPTS / "onert-train"


def measure_step_times(folder: Path, *command: object) -> list[float]:
    """Run a training command and return each epoch's milliseconds per step."""
    report = folder / "report.json"
    time_command(*command, "--learning-rate", 1e-4, "--report", report)
    return [epoch["ms_per_step"] for epoch in json.loads(report.read_text())["epochs"]]


def print_startup_times(models: Path) -> None:
    runs = {
        "--help": ["--help"],
        "smoke run": [models / "converted/keras_mlp.tflite", "--epochs", 1],
    }
    for title, arguments in runs.items():
        seconds = statistics.median(time_command(COMMAND, *arguments) for _ in range(7))
        print(f"{title}: {seconds:.2f} s")


def print_feature_cache_times(models: Path, folder: Path) -> None:
    """Compare the first epoch, which runs the frozen backbone, with those that read its cache."""
    run_example("mobilenetv2/prepare_data.py", folder, "--pictures", "--train", 1000, "--test", 10)
    flags = ["--data", folder / "train", "--num-classes", 10, "--train-last", 1, "--epochs", 4]
    for model in sorted(models.glob("public/mobilenet_*.tflite")):
        first, *later = measure_step_times(folder, COMMAND, model, *flags)
        cached = statistics.median(later)
        print(f"head of {model.stem}: {first:.1f} ms a step at first, then {cached:.2f}")


def print_mpi_times(models: Path, folder: Path) -> None:
    model = find_model("mobilenetv2", models, folder)
    command = [COMMAND, model, "--batch-size", 8, "--epochs", 6, "--threads", 1]
    runs = {"1 rank": command, "2 ranks": [SCRIPTS / "mpiexec", "-n", 2, *command, "--distributed"]}
    for title, run in runs.items():
        _warmup, *times = measure_step_times(folder, *run)
        median = statistics.median(times)
        print(f"MobileNetV2, batch 8, {title} of one thread: {median:.0f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models_option(parser)
    models = parser.parse_args().models
    print_startup_times(models)
    with tempfile.TemporaryDirectory() as folder:
        print_feature_cache_times(models, Path(folder))
        print_mpi_times(models, Path(folder))


if __name__ == "__main__":
    main()
