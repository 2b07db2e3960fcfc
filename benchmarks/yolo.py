"""YOLOv8n at 640x640: a float model file, random images with boxes, and Ultralytics' baseline."""

from pathlib import Path

import numpy as np
from PIL import Image

from .common import ONERT_TRAIN, time_command

SIDE = 640
BOXES = ((0.3, 0.3, 0.2, 0.3), (0.7, 0.6, 0.3, 0.2))  # In each image, as YOLO's x, y, w and h.


def write_model(source: Path, path: Path) -> None:
    """Write a published int8 YOLOv8n with one class as a float model of the benchmark's size."""
    time_command(*ONERT_TRAIN, source, "--dequantize", "--input-size", SIDE, "-o", path)


def write_images(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for name in "images", "labels":
        (folder / name).mkdir(parents=True, exist_ok=True)
    labels = "".join(f"0 {x} {y} {width} {height}\n" for x, y, width, height in BOXES)
    for index in range(count):
        pixels = rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{index}.bmp")
        (folder / f"labels/{index}.txt").write_text(labels)


class UltralyticsBaseline:
    """Trains Ultralytics' own model with its own loss, on one batch that is already in memory."""

    def __init__(self, learning_rate: float, threads: int, batch_size: int) -> None:
        import torch
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        torch.set_num_threads(threads)
        self.model = DetectionModel("yolov8n.yaml", nc=1, verbose=False)
        self.model.to(memory_format=torch.channels_last).train()
        self.model.args = get_cfg()
        self.optimizer = torch.optim.Adam(self.model.parameters(), learning_rate, fused=True)
        images = torch.rand(batch_size, 3, SIDE, SIDE)
        self.batch = {
            "img": images.contiguous(memory_format=torch.channels_last),
            "batch_idx": torch.arange(batch_size).repeat_interleave(len(BOXES)).float(),
            "cls": torch.zeros(batch_size * len(BOXES), 1),
            "bboxes": torch.tensor(BOXES).repeat(batch_size, 1),
        }

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.model(self.batch)[0].sum()
        loss.backward()
        self.optimizer.step()
        return loss.item()
