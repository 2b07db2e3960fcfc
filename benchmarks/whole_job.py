"""Time from the command to the saved model, on 1,000 JPEG images: onert-train against PyTorch.

The two take turns. Both train all layers of the same file with Adam at batch 32. PyTorch's loader
has two processes, and decodes and resizes with Pillow in each epoch, as torchvision's ImageFolder
does.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from .common import ONERT_TRAIN, add_models_option, run_example, time_command
from .models import find_model

NUM_IMAGES = 1000
NUM_CLASSES = 10
LEARNING_RATE = 1e-5
EPOCHS_BY_MODEL = {"mobilenet_v1_0.25_224_1_metadata_1.tflite": 3, "mobilenetv2": 1}


def write_photos(folder: Path) -> Path:
    """Write Fashion-MNIST as 640x480 JPEGs, tinted and noisy so that they decode like photos."""
    options = "--pictures", "--train", NUM_IMAGES, "--test", 1
    run_example("mobilenetv2/prepare_data.py", folder, *options)
    rng = np.random.default_rng(0)
    for path in sorted((folder / "train").rglob("*.png")):
        grey = np.asarray(Image.open(path).resize((640, 480)))
        tinted = grey[..., None] * rng.uniform(0.5, 0.9, 3)
        noise = rng.integers(24, size=(480, 640, 1))
        Image.fromarray(np.uint8(tinted + noise)).save(path.with_suffix(".jpg"), quality=85)
        path.unlink()
    return folder / "train"


class ImageFolder:
    """A PyTorch dataset over a folder with a subfolder per class."""

    def __init__(self, root: Path) -> None:
        self.samples = []
        for label, folder in enumerate(sorted(root.iterdir())):
            self.samples += [(path, label) for path in sorted(folder.iterdir())]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        return np.asarray(image, np.float32) / 127.5 - 1, label


def train_in_pytorch(model: str, photos: str, epochs: int, output: str) -> None:
    import torch

    from onert_train import load
    from tests.support import state_of

    from .baselines import TorchBaseline

    graph = state_of(load(model)).graph
    baseline = TorchBaseline(graph, "adam", LEARNING_RATE, torch.get_num_threads())
    loader = torch.utils.data.DataLoader(
        ImageFolder(Path(photos)), 32, shuffle=True, num_workers=2, persistent_workers=True
    )
    for _ in range(epochs):
        for x, labels in loader:
            baseline.step(x.numpy(), labels.numpy())
    torch.save(baseline.parameters, output)


def measure_table_row(model: Path, photos: Path, epochs: int, rounds: int) -> str:
    """Give the model a new head, then time both trainers on the result."""
    start = photos.with_name(f"start{model.suffix}")
    output = photos.with_name(f"trained{model.suffix}")
    data = "--data", photos, "--input-range=-1..1"
    new_head = "--num-classes", NUM_CLASSES, "--epochs", 0
    time_command(*ONERT_TRAIN, model, *data, *new_head, "-o", start)
    training = "--learning-rate", LEARNING_RATE, "--epochs", epochs
    our_command = *ONERT_TRAIN, start, *data, *training, "-o", output
    torch_arguments = json.dumps([str(start), str(photos), epochs, f"{output}.pt"])
    torch_command = sys.executable, "-m", "benchmarks.whole_job", "--pytorch", torch_arguments
    times = [(time_command(*our_command), time_command(*torch_command)) for _ in range(rounds)]
    our_seconds, torch_seconds = map(statistics.median, zip(*times, strict=True))
    title = f"{model.stem}, {epochs} {'epoch' if epochs == 1 else 'epochs'}"
    speed = torch_seconds / our_seconds
    return f"| {title} | {our_seconds:.1f} | {torch_seconds:.1f} | {speed:.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models_option(parser)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--pytorch", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.pytorch:
        train_in_pytorch(*arguments.pytorch)
        return
    print("| Model | onert-train, s | PyTorch, s | Speed |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        photos = write_photos(Path(folder))
        for name, epochs in EPOCHS_BY_MODEL.items():
            if model := find_model(name, arguments.models, Path(folder)):
                print(measure_table_row(model, photos, epochs, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
