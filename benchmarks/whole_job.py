"""From the command to the written file, for 1,000 JPEG pictures: onert-train and PyTorch in turns.

Both train all layers of the same file with Adam at batch 32. PyTorch's loader has two processes,
and decodes and resizes with Pillow in each epoch, as torchvision's ImageFolder does.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from .models import ROOT, find_model, run_example

PICTURES, CLASSES, RATE = 1000, 10, 1e-5
EPOCHS = {"mobilenet_v1_0.25_224_1_metadata_1.tflite": 3, "mobilenetv2": 1}
OURS = (sys.executable, "-m", "onert_train")


def write_photos(folder: Path) -> Path:
    """Fashion-MNIST, blown up to the size and the grain of small photos."""
    run_example(
        "mobilenetv2/prepare_data.py", folder, "--pictures", "--train", PICTURES, "--test", 1
    )
    rng = np.random.default_rng(0)
    for path in sorted((folder / "train").rglob("*.png")):
        large = np.asarray(Image.open(path).resize((640, 480)))[..., None] * rng.uniform(
            0.5, 0.9, 3
        )
        grain = rng.integers(24, size=(480, 640, 1))
        Image.fromarray(np.uint8(large + grain)).save(path.with_suffix(".jpg"), quality=85)
        path.unlink()
    return folder / "train"


class Photos:
    def __init__(self, folder: Path) -> None:
        classes = enumerate(sorted(folder.iterdir()))
        self.samples = [(path, label) for label, own in classes for path in sorted(own.iterdir())]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int):
        path, label = self.samples[row]
        picture = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        return np.asarray(picture, np.float32) / 127.5 - 1, label


def train_in_pytorch(model: str, photos: str, epochs: int, output: str) -> None:
    import torch

    from onert_train.model import load, state_of

    from .peers import TorchPeer

    peer = TorchPeer(state_of(load(model)).graph, "adam", RATE, torch.get_num_threads())
    loader = torch.utils.data.DataLoader(
        Photos(Path(photos)), 32, shuffle=True, num_workers=2, persistent_workers=True
    )
    for _ in range(epochs):
        for x, labels in loader:
            peer.step(x.numpy(), labels.numpy())
    torch.save(peer.parameters, output)


def seconds(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def race(model: Path, photos: Path, epochs: int, rounds: int) -> str:
    start, output = (photos.with_name(name + model.suffix) for name in ("start", "trained"))
    data = "--data", photos, "--input-range=-1..1"
    seconds(*OURS, model, *data, "--num-classes", CLASSES, "--epochs", 0, "-o", start)
    ours = *OURS, start, *data, "--learning-rate", RATE, "--epochs", epochs, "-o", output
    job = json.dumps([str(start), str(photos), epochs, f"{output}.pt"])
    theirs = sys.executable, "-m", "benchmarks.whole_job", "--pytorch", job
    times = [(seconds(*ours), seconds(*theirs)) for _ in range(rounds)]
    a, b = map(statistics.median, zip(*times, strict=True))
    return (
        f"| {model.stem}, {epochs} epoch{'s' * (epochs > 1)} | {a:.1f} | {b:.1f} | {b / a:.1f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=ROOT.parent / "shared/models")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--pytorch", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.pytorch:
        train_in_pytorch(*arguments.pytorch)
        return
    print("| Model | onert-train, s | PyTorch, s | Speed |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        photos = write_photos(Path(folder))
        for name, epochs in EPOCHS.items():
            if model := find_model(name, arguments.models, Path(folder)):
                print(race(model, photos, epochs, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
