"""Compares the metric that a run prints with what MediaPipe, Ultralytics or LiteRT-LM gives.

Each model is trained briefly. The runtime then gets the written file and the raw validation files,
and does its own preprocessing. It needs `mediapipe`, `ultralytics` and `litert-lm-api`.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train import Data, Model, Settings, load

from . import reference_metrics, runtime_metrics
from .common import add_shared_option, read_banking77
from .jobs import CELL_GREYS, DEEPLAB, SSD, write_cell_masks
from .model_variants import (
    add_ultralytics_metadata,
    convert_to_model_maker_form,
    give_float_input,
    replace_chat_template,
    strip_metadata,
)

MOBILENET = "mobilenet_v1_0.25_224_1_metadata_1.tflite"
MOBILENET_UINT8 = "mobilenet_v2_1.0_224_quant.tflite"
MOBILENET_SIZE = 224
YOLO_SIZE = 256
NUM_IMAGENET_CLASSES = 1001
NUM_CHATS = 300
# ChatML in a form that LiteRT-LM can render. Like SmolLM2's, it begins with the start token.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Result(NamedTuple):
    """A metric as onert-train printed it, and as the runtime gave it."""

    metric: str
    printed: float
    in_runtime: float


class RuntimeBenchmarks:
    """Trains models and measures them in their runtimes. Its public methods return a `Result`."""

    def __init__(self, shared: Path, folder: Path) -> None:
        self.shared = shared
        self.data = shared / "data"
        self.folder = folder

    def _train(self, source: Path | bytes, data: Data, **settings: object) -> tuple:
        """Return the written file, its class names, and the printed validation results."""
        model: Model = load(source)
        history = model.fit(data, Settings(num_classes="auto", **settings))
        path = self.folder / "trained.tflite"
        model.save(path)
        return path, model.labels, history.after

    def classify_images(
        self, source: Path | bytes, dataset: str, judge: Callable, **options: object
    ) -> Result:
        root = self.data / dataset
        path, _, after = self._train(source, Data.open(root, **options), epochs=3)
        return Result("Accuracy", after.accuracy, judge(path, root / "val"))

    def classify_arrays(self, source: Path) -> Result:
        """Train on uint8 arrays of the images, and give MediaPipe the files."""
        root = self.data / "grocery_fruit"
        arrays = {}
        for split in "train", "val":
            paths = sorted((root / split).glob("*/*"))
            shape = (1, MOBILENET_SIZE, MOBILENET_SIZE, 3)
            images = np.array([reference_metrics.read_image(path, shape) for path in paths])
            arrays[split] = images, np.array([path.parent.name for path in paths])
        data = Data(*arrays["train"], validation=Data(*arrays["val"]))
        path, _, after = self._train(source, data, epochs=3)
        accuracy = runtime_metrics.image_accuracy_in_mediapipe(path, root / "val")
        return Result("Accuracy", after.accuracy, accuracy)

    def segment(self, source: Path | bytes, greys: list[int], **options: object) -> Result:
        root = write_cell_masks(self.data, self.folder / f"cells{len(greys)}", greys)
        path, _, after = self._train(source, Data.open(root, **options), epochs=3)
        iou = runtime_metrics.mean_iou_in_mediapipe(path, root / "val", greys)
        return Result("Mean IoU", after.metrics["mean_iou"], iou)

    def detect_blood_cells(self, source: Path | bytes) -> Result:
        root = self.data / "blood_cells_voc"
        path, labels, after = self._train(source, Data.open(root), epochs=8)
        images = reference_metrics.read_voc(root, "val", labels)
        _, mean_ap = runtime_metrics.coco_metrics_in_mediapipe(path, images, labels)
        return Result("mAP", after.metrics["map"], mean_ap)

    def detect_with_yolo(self, source: Path | bytes) -> Result:
        root = self.data / "blood_cells_voc"
        path, labels, after = self._train(source, Data.open(root), epochs=8)
        images = reference_metrics.read_voc(root, "val", labels)
        _, mean_ap = runtime_metrics.coco_metrics_in_ultralytics(path, images, YOLO_SIZE)
        return Result("mAP", after.metrics["map"], mean_ap)

    def classify_audio(self, source: Path | bytes, **options: object) -> Result:
        root = self.data / "esc10"
        path, _, after = self._train(source, Data.open(root, **options))
        accuracy = runtime_metrics.audio_accuracy_in_mediapipe(path, root / "val")
        return Result("Accuracy", after.accuracy, accuracy)

    def classify_texts(self, source: Path) -> Result:
        path, _, after = self._train(source, Data.open(self.data / "banking77"))
        texts = read_banking77(self.shared, "test")
        accuracy = runtime_metrics.text_accuracy_in_mediapipe(path, texts)
        return Result("Accuracy", after.accuracy, accuracy)

    def complete_chats(self, source: Path) -> Result:
        """Train a language model to answer a banking question with the name of its intent."""
        rng = np.random.default_rng(0)
        chats = {}
        for split in "train", "test":
            rows = rng.permutation(read_banking77(self.shared, split))[:NUM_CHATS].tolist()
            chats[split] = [(text.strip(), intent) for text, intent in rows]
            lines = [json.dumps({"prompt": a, "completion": b}) for a, b in chats[split]]
            (self.folder / f"{split}.jsonl").write_text("\n".join(lines))
        model = load(replace_chat_template(source, CHAT_TEMPLATE, self.folder))
        validation = Data.open(self.folder / "test.jsonl")
        data = Data.open(self.folder / "train.jsonl", validation=validation)
        after = model.fit(data, Settings(epochs=3)).after
        path = self.folder / "trained.litertlm"
        model.save(path)
        loss = runtime_metrics.answer_loss_in_litert_lm(path, chats["test"], "<|im_end|>")
        return Result("Perplexity", after.metrics["perplexity"], math.exp(loss))


def list_cases(run: RuntimeBenchmarks) -> dict[str, Callable[[], Result]]:
    """Return the cases by name. One that ends in "bare" starts from a file without metadata."""
    models = run.shared / "models/public"
    mobilenet = models / MOBILENET
    ssd = models / SSD
    yamnet = models / "yamnet.tflite"
    yolo11 = give_float_input(run.shared / "vision_models/yolo11n_person_256_int8.tflite")
    in_mediapipe = runtime_metrics.image_accuracy_in_mediapipe

    def classify_in_ultralytics() -> Result:
        bare = strip_metadata(mobilenet)
        source = add_ultralytics_metadata(bare, "classify", MOBILENET_SIZE, NUM_IMAGENET_CLASSES)
        judge = runtime_metrics.image_accuracy_in_ultralytics
        return run.classify_images(source, "grocery_packages", judge)

    return {
        "mobilenet": lambda: run.classify_images(mobilenet, "grocery_fruit", in_mediapipe),
        "mobilenet-arrays": lambda: run.classify_arrays(mobilenet),
        "mobilenet-bare": lambda: run.classify_images(
            strip_metadata(mobilenet), "grocery_packages", in_mediapipe, input_range="-1..1"
        ),
        "mobilenet-uint8": lambda: run.classify_images(
            models / MOBILENET_UINT8, "grocery_fruit", in_mediapipe
        ),
        # Its input is 32x32, so these photos shrink as much as a camera's do for a larger model.
        "resnet-bare": lambda: run.classify_images(
            models / "pretrainedResnet.tflite", "grocery_fruit", in_mediapipe, input_range="0..255"
        ),
        "deeplab": lambda: run.segment(models / DEEPLAB, CELL_GREYS),
        "selfie-bare": lambda: run.segment(
            models / "selfie_segmentation_landscape.tflite", [0, 255], input_range="0..1"
        ),
        "ssd": lambda: run.detect_blood_cells(ssd),
        "ssd-bare": lambda: run.detect_blood_cells(strip_metadata(ssd)),
        "ssd-model-maker": lambda: run.detect_blood_cells(convert_to_model_maker_form(ssd)),
        "yamnet": lambda: run.classify_audio(yamnet),
        "yamnet-bare": lambda: run.classify_audio(strip_metadata(yamnet), sample_rate=16000),
        "text": lambda: run.classify_texts(next(models.glob("*regex_tokenizer*"))),
        "yolo": lambda: run.detect_with_yolo(
            add_ultralytics_metadata(yolo11, "detect", YOLO_SIZE, 1)
        ),
        "yolo-bare": lambda: run.detect_with_yolo(yolo11),
        "yolo-classifier": classify_in_ultralytics,
        "llama": lambda: run.complete_chats(
            run.shared / "models/language/tiny_llama_int8.litertlm"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="the cases to run")
    parser.add_argument("--keep", type=Path, help="a folder for the last trained model")
    add_shared_option(parser)
    arguments = parser.parse_args()
    print("| Case | Metric | Printed | In the runtime |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        cases = list_cases(RuntimeBenchmarks(arguments.shared, arguments.keep or Path(folder)))
        for name in arguments.only or cases:
            metric, printed, in_runtime = cases[name]()
            print(f"| {name} | {metric} | {printed:.3f} | {in_runtime:.3f} |", flush=True)


if __name__ == "__main__":
    main()
