"""Accuracy lost by quantization and recovered by training, measured in LiteRT on held-out data."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from examples.mobilenetv2.prepare_data import CLASSES, DATASET_FOLDER, read_split, write_images
from onert_train import Data, GraphBuilder, Settings, TensorInfo, load
from onert_train.analysis.layers import iter_layers
from tests.support import state_of

from . import reference_metrics
from .common import add_shared_option, time_command, time_training
from .jobs import CELL_GREYS, DEEPLAB, TaskBenchmarks
from .workloads import find_shared_model

MOBILENETS = {
    "v1": "mobilenet_v1_0.25_224_1_metadata_1.tflite",
    "v2": "mobilenet_v2_1.0_224_quant.tflite",
}
QUANTIZED_MODELS = "pretrainedResnet_quant", "kws_ref", "str_ww_ref", "mobilenet_v2_1.0_224_quant"
FASHION_SUBSETS = {
    "labelled": ("train", slice(1000)),
    "unlabelled": ("train", slice(1000, 2000)),
    "test": ("t10k", slice(2000)),
}
CASES = (
    "per_tensor",
    "per_tensor_labels",
    "v1_int8",
    "v2_int8",
    "segmenter_int8",
    "against_tunner",
    "reported_accuracy",
)


def quantize_per_tensor(source: Path, samples: np.ndarray, target: Path) -> None:
    """Write an int8 model with one scale per tensor, as old TensorFlow converters did."""
    from tensorflow.lite.python.convert import mlir_quantize
    from tensorflow.lite.python.optimize.calibrator import Calibrator

    calibrated = Calibrator(source.read_bytes()).calibrate(lambda: ([x[None]] for x in samples))
    target.write_bytes(mlir_quantize(calibrated, disable_per_channel=True))


def to_quantized_input(images: np.ndarray, model_input: TensorInfo) -> np.ndarray:
    """Stretch 28x28 images to the input's shape, and shift them into its 8-bit range."""
    height, width, *channels = (size for size in model_input.shape if size > 1)
    images = images[:, np.arange(height) * 28 // height][:, :, np.arange(width) * 28 // width]
    values = images[..., None].repeat(channels or 1, 3).astype(int)
    values += np.iinfo(model_input.dtype).min
    return values.astype(model_input.dtype).reshape(-1, *model_input.shape[1:])


def replace_pooling_with_mean(source: Path, target: Path) -> None:
    """Rebuild MobileNetV1 with Mean instead of AveragePool2D, which litert-tunner cannot load."""
    graph = state_of(load(source)).graph
    builder = GraphBuilder()
    x = builder.input((1, 224, 224, 3))
    *backbone, head = iter_layers(graph)
    for layer in backbone:
        constants = (graph.tensors[index].data for index in (layer.weights, layer.bias))
        x = builder.op(layer.operation.kind, x, *constants, **layer.operation.options)
    weights = graph.tensors[head.weights].data[:, 0, 0]
    bias = graph.tensors[head.bias].data
    logits = builder.op("FULLY_CONNECTED", builder.op("MEAN", x, [1, 2]), weights, bias)
    builder.build(builder.op("SOFTMAX", logits), format="tflite").save(target)


class QuantizationBenchmarks:
    """Has a method for each name in CASES. Images and models are made once, in `folder`."""

    def __init__(self, shared: Path, folder: Path, extra_flags: list[str]) -> None:
        self.shared = shared
        self.folder = folder
        self.extra_flags = extra_flags

    def _image_folder(self, subset: str) -> Path:
        """Return a folder with a subfolder per class, or a flat one for the unlabelled subset."""
        path = self.folder / subset
        if not path.exists():
            split, rows = FASHION_SUBSETS[subset]
            images, labels = read_split(DATASET_FOLDER, split, rows.stop)
            if subset == "unlabelled":
                labels = np.zeros_like(labels)
            write_images(path, images[rows], labels[rows])
        return path / CLASSES[0] if subset == "unlabelled" else path

    def _image_array(self, subset: str, count: int | None = None) -> np.ndarray:
        paths = sorted(self._image_folder(subset).rglob("*.png"), key=lambda path: path.name)
        images = [reference_metrics.read_image(path, (1, 224, 224)) for path in paths[:count]]
        return np.float32(images) / 127.5 - 1

    def _float_model(self, version: str) -> Path:
        """Return a MobileNet in float32, fine-tuned on Fashion-MNIST."""
        path = self.folder / f"{version}.tflite"
        if not path.exists():
            model = load(self.shared / "models/public" / MOBILENETS[version])
            model.dequantize()
            data = Data.open(self._image_folder("labelled"), input_range="-1..1")
            model.fit(data, Settings(num_classes="auto", epochs=3 if version == "v1" else 1))
            model.save(path)
        return path

    def _per_tensor_model(self, version: str) -> Path:
        path = self.folder / f"{version}_per_tensor.tflite"
        if not path.exists():
            quantize_per_tensor(
                self._float_model(version), self._image_array("labelled", 200), path
            )
        return path

    def _test_accuracy(self, model: Path, class_names: list[str]) -> str:
        predict, shape = reference_metrics.load_in_litert(model)
        is_correct = []
        for path in self._image_folder("test").glob("*/*"):
            scores = predict(reference_metrics.read_image(path, shape) / 127.5 - 1)[0]
            is_correct.append(class_names[scores.argmax()] == path.parent.name)
        return f"{np.mean(is_correct):.1%}"

    def _train(self, name: str, model: Path, data: Path, *flags: object) -> tuple[Path, str]:
        """Return the trained file, and the time that the command took."""
        output = self.folder / f"{name}.tflite"
        seconds = time_training(model, data, output, *flags, *self.extra_flags)
        return output, f"{seconds:.0f} s"

    def per_tensor(self) -> str:
        """Recover a per-tensor int8 model by distillation from its float source, without labels."""
        teacher = self._float_model("v1")
        student = self._per_tensor_model("v1")
        flags = "--teacher", teacher, "--epochs", 10
        distilled, duration = self._train(
            "distilled", student, self._image_folder("unlabelled"), *flags
        )
        models = {"float": teacher, "per tensor": student, "distilled": distilled}
        class_names = load(teacher).labels
        results = [f"{name} {self._test_accuracy(m, class_names)}" for name, m in models.items()]
        return f"{', '.join(results)} in {duration}"

    def per_tensor_labels(self) -> str:
        """Recover the same model by training on labels, without a teacher."""
        class_names = load(self._float_model("v1")).labels
        label_file = self.folder / "names.txt"
        label_file.write_text("\n".join(class_names))
        flags = "--labels", label_file, "--input-range", "-1..1"
        source = self._per_tensor_model("v1")
        model, duration = self._train("labels", source, self._image_folder("labelled"), *flags)
        return f"{self._test_accuracy(model, class_names)} in {duration}"

    def against_tunner(self, epochs: int = 3) -> str:
        """Distil with onert-train, and with litert-tunner at two learning rates, on one array."""
        teacher = self.folder / "mean.tflite"
        student = self.folder / "mean_per_tensor.tflite"
        samples = self.folder / "x.npy"
        replace_pooling_with_mean(self._float_model("v1"), teacher)
        quantize_per_tensor(teacher, self._image_array("labelled", 200), student)
        np.save(samples, self._image_array("unlabelled"))
        flags = "--teacher", teacher, "--epochs", epochs
        runs = {"onert-train": self._train("mean_distilled", student, samples, *flags)}
        for learning_rate in 1e-3, 1e-2:
            output = self.folder / f"tunner_{learning_rate}.tflite"
            arguments = student, teacher, samples, epochs, learning_rate, output
            seconds = time_command(sys.executable, "-m", "benchmarks.tunner", *arguments)
            runs[f"tunner at {learning_rate}"] = output, f"{seconds:.0f} s"
        runs |= {"float": (teacher, ""), "start": (student, "")}
        class_names = load(self._float_model("v1")).labels
        return "; ".join(
            f"{name} {self._test_accuracy(model, class_names)} {duration}"
            for name, (model, duration) in runs.items()
        )

    def reported_accuracy(self) -> str:
        """Compare the accuracy of `evaluate` with LiteRT's, for quantized models with new heads."""
        results = []
        for name in QUANTIZED_MODELS:
            model = load(find_shared_model(self.shared, name))
            is_large = name.startswith("mobilenet")
            count = 300 if is_large else 1000
            images, labels = read_split(DATASET_FOLDER, "train", count)
            settings = Settings(num_classes=10, epochs=1, train_last=1 if is_large else None)
            model.fit(Data(to_quantized_input(images, model.inputs[0]), labels), settings)
            path = self.folder / "new_head.tflite"
            model.save(path)

            images, labels = read_split(DATASET_FOLDER, "t10k", count)
            x = to_quantized_input(images, model.inputs[0])
            predict, _ = reference_metrics.load_in_litert(path)
            in_litert = np.mean([predict(sample)[0].argmax() for sample in x] == labels)
            reported = model.evaluate(Data(x, labels)).accuracy
            results.append(f"{name} {reported:.1%}, {in_litert:.1%}")
        return "; ".join(results)

    def _quantize_classifier(self, version: str, *flags: object) -> str:
        """Return the accuracy before and after quantizing, the relative size and the time."""
        source = self._float_model(version)
        data = self._image_folder("unlabelled")
        model, duration = self._train(f"{version}_int8", source, data, "--quantize", "int8", *flags)
        before, after = (self._test_accuracy(path, load(source).labels) for path in (source, model))
        size = model.stat().st_size / source.stat().st_size
        return f"{before} to {after}, {size:.0%}, {duration}"

    def v1_int8(self) -> str:
        return self._quantize_classifier("v1")

    def v2_int8(self) -> str:
        return self._quantize_classifier("v2", "--epochs", 1)

    def segmenter_int8(self) -> str:
        """Return DeepLab's mean IoU before and after quantizing, the relative size and the time."""
        tasks = TaskBenchmarks(self.shared, self.folder, ["--epochs", "2"])
        root = tasks.write_cell_masks("cells")
        source = self.folder / "cells.tflite"
        if not source.exists():
            tasks.train("cells", tasks.models / DEEPLAB, root)
        flags = "--quantize", "int8", "--epochs", 1
        model, duration = self._train("cells_int8", source, root / "train/images", *flags)
        before, after = (
            reference_metrics.mean_iou(path, root / "val", CELL_GREYS, mean=127.5, std=127.5)
            for path in (source, model)
        )
        size = model.stat().st_size / source.stat().st_size
        return f"{before:.1%} to {after:.1%}, {size:.0%}, {duration}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    add_shared_option(parser)
    parser.add_argument("--keep", type=Path, help="a folder for the models and logs")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = QuantizationBenchmarks(arguments.shared, arguments.keep or Path(folder), flags)
        for case in arguments.only:
            print(f"{case}: {getattr(benchmarks, case)()}", flush=True)


if __name__ == "__main__":
    main()
