"""Trains on sensor recordings as they are, and measures the written file in LiteRT."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import onert_train

from .common import add_shared_option, time_training

GESTURE_ROWS = 119
FOLDS = 5


def count_right(path: Path, windows: list[np.ndarray], labels: list[str]) -> int:
    names = onert_train.load(path).labels
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    count = 0
    for window, label in zip(windows, labels, strict=True):
        interpreter.set_tensor(source["index"], np.float32(window).reshape(source["shape"]))
        interpreter.invoke()
        count += names[interpreter.get_tensor(result["index"]).argmax()] == label
    return count


def run_basic_motions(data: Path, folder: Path, flags: list[str]) -> None:
    start, output = folder / "start.tflite", folder / "mine.tflite"
    onert_train.new("sensor").save(start)
    seconds = time_training(start, data / "train", output, *flags)
    paths = sorted(data.glob("val/*/*.csv"))
    windows = [np.loadtxt(path, delimiter=",", skiprows=1)[:, -6:] for path in paths]
    right = count_right(output, windows, [path.parent.name for path in paths])
    print(f"| BasicMotions | {seconds:.0f} | {right} of {len(paths)} |")


def run_gestures(data: Path, folder: Path, flags: list[str]) -> None:
    """Cross-validate, since the files hold few gestures."""
    gestures = {}
    for path in data.glob("*.csv"):
        header, *rows = filter(str.strip, path.read_text().splitlines())
        gestures[path.stem] = np.reshape(rows, (-1, GESTURE_ROWS))
    (folder / "fold").mkdir()
    right = 0
    for fold in range(FOLDS):
        windows, labels = [], []
        for name, blocks in gestures.items():
            is_held_out = np.arange(len(blocks)) % FOLDS == fold
            text = "\n\n".join(map("\n".join, blocks[~is_held_out]))
            (folder / f"fold/{name}.csv").write_text(f"{header}\n{text}\n")
            windows += [np.loadtxt(block, delimiter=",") for block in blocks[is_held_out]]
            labels += [name] * is_held_out.sum()
        output = folder / "mine.tflite"
        seconds = time_training(data / "arduino_gesture.tflite", folder / "fold", output, *flags)
        right += count_right(output, windows, labels)
    print(f"| Arduino | {seconds:.0f} | {right} of {sum(map(len, gestures.values()))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    parser.add_argument("--flags", default="--num-classes auto", help="The flags for training.")
    options = parser.parse_args()
    print("| Data | Seconds | Right |")
    with tempfile.TemporaryDirectory() as folder:
        flags = options.flags.split()
        run_gestures(options.shared / "data/arduino_gestures", Path(folder), flags)
        run_basic_motions(options.shared / "data/basic_motions", Path(folder), flags)


if __name__ == "__main__":
    main()
