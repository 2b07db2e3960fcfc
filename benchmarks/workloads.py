"""Workloads for `benchmarks.defaults`: models with labelled data, of many kinds and run lengths."""

import re
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from examples.mobilenetv2.prepare_data import (
    CLASSES,
    DATASET_FOLDER,
    MEAN,
    STD,
    read_split,
    standardize,
    write_images,
)
from onert_train import Data, Model, Settings, load

from .common import ROOT, read_banking77, run_example
from .image_sets import write_blood_cells
from .models import write_transformer

# The keys are the methods of `WorkloadBuilder` that build them.
WORKLOAD_TITLES = {
    "mobilenet_v1": "MobileNetV1 0.25, new head; 1,000 images, 3 epochs",
    "few_images": "The same, already tuned on 5 classes; 15 more images, 5 epochs",
    "personal_8": "The tuned model; 8 images in negative, 20 epochs",
    "personal_30": "The tuned model; 30 images in negative, 20 epochs",
    "new_head_8": "MobileNetV1 0.25, new head; 8 images of 4 classes, 20 epochs",
    "new_head_30": "MobileNetV1 0.25, new head; 30 images of 10 classes, 20 epochs",
    "wake_words": "Visual wake words, new head; 1,000 images, 5 epochs",
    "resnet_int8": "ResNet in int8, its own head; 2,000 images, 2 epochs",
    "lstm": "LSTM, its own head; 4,000 images, 3 epochs",
    "embeddings": "Averaged embeddings, new head; 10 banking intents, 40 epochs",
    "encoder": "Transformer from scratch; 10 banking intents, 8 epochs",
    "decoder": "Decoder from scratch; the next letter of 20,000 texts, 2 epochs",
    "cnn": "CNN from scratch; 4,000 images, 3 epochs",
    "deep": "MobileNetV2 from scratch; 3,000 images, 2 epochs",
    "mlp": "MLP from scratch; 60,000 images, 5 epochs",
    "digits": "The digits example; 5 epochs",
    "gestures": "Hand gestures, a model that knows them; 3,600 rows, 5 epochs",
    "gestures_8": "The same model; 8 turned hands, 20 epochs",
    "gestures_30": "The same model; 30 turned hands, 20 epochs",
    "many_rows": "The same model; 2 million rows that a random network labels, 1 epoch",
    "blood_cells": "MobileNetV2 in uint8, new head; 240 cut-out blood cells, 3 epochs",
    "reviews": "A review classifier, new head; all 77 banking intents, 15 epochs",
    "keywords_int8": "Keyword spotter in int8, new head; 3,000 halved images, 3 epochs",
    "digits_8": "The digits example, trained; 8 digits moved by a pixel, 20 epochs",
    "digits_30": "The digits example, trained; 30 digits moved by a pixel, 20 epochs",
}
# The automatic recipe's constants were not tuned on these.
HELD_OUT_WORKLOADS = ("many_rows", "digits_8", "digits_30")

PAD_TOKEN = 0
START_TOKEN = 1
UNKNOWN_TOKEN = 2
FIRST_WORD_TOKEN = 3


class Workload(NamedTuple):
    """A model, its training and test data, and how long to train it."""

    model: Model
    training: Data
    test: Data
    epochs: int
    num_classes: int | None = None  # The size of a new head, if it gets one.


def find_shared_model(shared: Path, prefix: str) -> Path:
    return next(shared.glob(f"models/*/{prefix}*"))


def load_fashion(count: int, preprocess: Callable[[np.ndarray], np.ndarray]) -> list[Data]:
    """Return `count` training images and 2,000 test images of Fashion-MNIST."""
    splits = read_split(DATASET_FOLDER, "train", count), read_split(DATASET_FOLDER, "t10k", 2000)
    return [Data(preprocess(images), labels) for images, labels in splits]


def _take_classes_in_turn(labels: np.ndarray, num_classes: int, count: int) -> np.ndarray:
    """Return the first `count` rows that have the first classes equally often, or nearly so."""
    by_class = [np.flatnonzero(labels == label) for label in range(num_classes)]
    return np.array([by_class[i % num_classes][i // num_classes] for i in range(count)])


def load_intents(
    shared: Path, num_intents: int, length: int, vocabulary: dict[str, int] | int
) -> list[Data]:
    """Return the training and test texts of Banking77's first intents, as token ids.

    If `vocabulary` is a size, it is made of the commonest words of the training texts.
    """
    splits = [read_banking77(shared, split) for split in ("train", "test")]
    intents = list(dict.fromkeys(intent for _, intent in splits[0]))[:num_intents]
    splits = [[row for row in rows if row[1] in intents] for rows in splits]

    def split_words(text: str) -> list[str]:
        return re.findall(r"[\w']+", text.lower())

    if isinstance(vocabulary, int):
        counts = Counter(word for text, _ in splits[0] for word in split_words(text))
        commonest = counts.most_common(vocabulary - FIRST_WORD_TOKEN)
        vocabulary = {word: i for i, (word, _) in enumerate(commonest, start=FIRST_WORD_TOKEN)}

    def encode(text: str) -> list[int]:
        tokens = [vocabulary.get(word, UNKNOWN_TOKEN) for word in split_words(text)]
        return [START_TOKEN, *tokens, *[PAD_TOKEN] * length][:length]

    datasets = []
    for rows in splits:
        x = np.array([encode(text) for text, _ in rows])
        y = np.array([intents.index(intent) for _, intent in rows])
        datasets.append(Data(x, y))
    return datasets


class WorkloadBuilder:
    """Builds the workloads of WORKLOAD_TITLES, one per public method. Files go into `folder`."""

    def __init__(self, shared: Path, folder: Path) -> None:
        self.shared = shared
        self.folder = folder

    def _load_model(self, prefix: str) -> Model:
        return load(find_shared_model(self.shared, prefix))

    def _write_fashion(self, name: str, split: str, rows: slice, num_classes: int = 10) -> Data:
        """Write Fashion-MNIST images to a folder with a subfolder per class, and open that."""
        images, labels = read_split(DATASET_FOLDER, split, 10_000)
        is_wanted = labels < num_classes
        write_images(self.folder / name, images[is_wanted][rows], labels[is_wanted][rows])
        return Data.open(self.folder / name)

    def mobilenet_v1(self) -> Workload:
        data = [self._write_fashion(split, split, slice(1000)) for split in ("train", "t10k")]
        model = self._load_model("mobilenet_v1_0.25")
        return Workload(model, *data, epochs=3, num_classes=len(CLASSES))

    def _tune_on_five_classes(self) -> Model:
        model = self._load_model("mobilenet_v1_0.25")
        model.replace_head(5)
        head_only = Settings(train_last=1, learning_rate=3e-3, epochs=30, schedule="cosine")
        model.fit(self._write_fashion("first", "train", slice(300), 5), head_only)
        return load(model.to_bytes())

    def few_images(self) -> Workload:
        training = self._write_fashion("more", "train", slice(300, 315), 5)
        test = self._write_fashion("test", "t10k", slice(500), 5)
        return Workload(self._tune_on_five_classes(), training, test, epochs=5)

    def _personalize(self, count: int) -> Workload:
        """Return the tuned model with a few images in negative, and many of those to test on."""
        data = []
        for split, wanted in ("train", count), ("t10k", 500):
            images, labels = read_split(DATASET_FOLDER, split, 2000)
            rows = _take_classes_in_turn(labels, 5, wanted)
            write_images(self.folder / split, 255 - images[rows], labels[rows])
            data.append(Data.open(self.folder / split))
        return Workload(self._tune_on_five_classes(), *data, epochs=20)

    def personal_8(self) -> Workload:
        return self._personalize(8)

    def personal_30(self) -> Workload:
        return self._personalize(30)

    def _learn_from_few(self, count: int, num_classes: int) -> Workload:
        images, labels = read_split(DATASET_FOLDER, "train", 2000)
        rows = _take_classes_in_turn(labels, num_classes, count)
        write_images(self.folder / "train", images[rows], labels[rows])
        test = self._write_fashion("test", "t10k", slice(500), num_classes)
        model = self._load_model("mobilenet_v1_0.25")
        return Workload(model, Data.open(self.folder / "train"), test, 20, num_classes)

    def new_head_8(self) -> Workload:
        return self._learn_from_few(8, num_classes=4)

    def new_head_30(self) -> Workload:
        return self._learn_from_few(30, num_classes=10)

    def _turn_hands(self, count: int) -> Workload:
        """Return the gesture model with a few hands that are turned by 60 degrees."""
        rows = self._read_gestures()
        labels = rows[:, 0].astype(int)
        cos, sin = np.cos(np.pi / 3), np.sin(np.pi / 3)
        points = (rows[:, 1:].reshape(-1, 21, 2) @ [[cos, sin], [-sin, cos]]).reshape(-1, 42)
        few = _take_classes_in_turn(labels, 3, count)
        data = Data(points[few], labels[few]), Data(points[-2000:], labels[-2000:])
        return Workload(self._load_model("keypoint_classifier"), *data, epochs=20)

    def gestures_8(self) -> Workload:
        return self._turn_hands(8)

    def gestures_30(self) -> Workload:
        return self._turn_hands(30)

    def wake_words(self) -> Workload:
        data = load_fashion(1000, lambda images: (standardize(images, 96) * STD + MEAN) / 255)
        return Workload(self._load_model("vww_96_float"), *data, epochs=5, num_classes=len(CLASSES))

    def resnet_int8(self) -> Workload:
        data = load_fashion(2000, lambda images: standardize(images, 32) * STD + MEAN)
        return Workload(self._load_model("pretrainedResnet_quant"), *data, epochs=2)

    def lstm(self) -> Workload:
        data = load_fashion(4000, lambda images: images / 255)
        return Workload(self._load_model("trained_lstm"), *data, epochs=3)

    def embeddings(self) -> Workload:
        path = find_shared_model(self.shared, "test_model_nl_classifier")
        lines = zipfile.ZipFile(path).read("vocab.txt").decode().split("\n")
        entries = [line.split(" ") for line in lines if line]
        data = load_intents(self.shared, 10, 256, {word: int(index) for word, index in entries})
        return Workload(load(path), *data, epochs=40, num_classes=10)

    def encoder(self) -> Workload:
        path = self.folder / "encoder.circle"
        write_transformer(path, tokens=20, width=64)
        return Workload(load(path), *load_intents(self.shared, 10, 20, 1000), epochs=8)

    def decoder(self) -> Workload:
        letters = list((self.shared / "data/language/shakespeare.txt").read_text().lower())
        _, tokens = np.unique(letters, return_inverse=True)
        sequences = tokens[: 9 * 22_000].reshape(-1, 9)
        data = [Data(split[:, :-1], split[:, 1:]) for split in np.split(sequences, [20_000])]
        return Workload(self._load_model("tico_decoder"), *data, epochs=2)

    def cnn(self) -> Workload:
        data = load_fashion(4000, lambda images: images / 255)
        return Workload(self._load_model("keras_cnn_fresh"), *data, epochs=3)

    def deep(self) -> Workload:
        path = self.folder / "deep.circle"
        samples = self.folder / "samples.npy"
        np.save(samples, standardize(read_split(DATASET_FOLDER, "train", 500)[0], 32))
        options = "--size", 32, "--classes", 10, "--samples", samples
        run_example("mobilenetv2/build_model.py", path, *options)
        data = load_fashion(3000, lambda images: standardize(images, 32))
        return Workload(load(path), *data, epochs=2)

    def mlp(self) -> Workload:
        data = load_fashion(60_000, lambda images: images.reshape(-1, 784) / np.float32(255))
        return Workload(self._load_model("keras_mlp"), *data, epochs=5)

    def digits(self) -> Workload:
        path = self.folder / "digits.circle"
        run_example("digits/build_model.py", path)
        with np.load(ROOT / "examples/digits/digits.npz") as arrays:
            x, y, test_x, test_y = arrays.values()
        return Workload(load(path), Data(x, y), Data(test_x, test_y), epochs=5)

    def _move_digits(self, count: int) -> Workload:
        """Return the digits model, trained, with a few images that are moved to the right."""
        model, training, *_ = self.digits()
        model.fit(training, Settings(learning_rate=0.01, schedule="cosine"))
        with np.load(ROOT / "examples/digits/digits.npz") as arrays:
            x, y, test_x, test_y = arrays.values()
        few = _take_classes_in_turn(y, 10, count)
        data = Data(np.roll(x[few], 1, axis=2), y[few]), Data(np.roll(test_x, 1, axis=2), test_y)
        return Workload(load(model.to_bytes()), *data, epochs=20)

    def digits_8(self) -> Workload:
        return self._move_digits(8)

    def digits_30(self) -> Workload:
        return self._move_digits(30)

    def _read_gestures(self) -> np.ndarray:
        """Return shuffled rows of a label and 21 points of a hand."""
        rows = np.loadtxt(find_shared_model(self.shared, "keypoint.csv"), delimiter=",")
        return np.random.default_rng(0).permutation(rows[rows[:, 0] < 3])

    def gestures(self) -> Workload:
        splits = np.split(self._read_gestures(), [3600])
        data = [Data(split[:, 1:], split[:, 0].astype(int)) for split in splits]
        return Workload(self._load_model("keypoint_classifier"), *data, epochs=5)

    def many_rows(self) -> Workload:
        rng = np.random.default_rng(0)
        x = rng.random((2_020_000, 42), np.float32) - 0.5
        hidden = np.abs(x @ rng.normal(size=(42, 6)))
        y = (hidden @ np.kron(np.eye(3), [[1], [1]])).argmax(axis=1)  # Two units for each class.
        data = Data(x[20_000:], y[20_000:]), Data(x[:20_000], y[:20_000])
        return Workload(self._load_model("keypoint_classifier"), *data, epochs=1)

    def blood_cells(self) -> Workload:
        write_blood_cells(self.shared, self.folder)
        data = Data.open(self.folder / "train"), Data.open(self.folder / "val")
        model = self._load_model("mobilenet_v2_1.0_224_quant")
        return Workload(model, *data, epochs=3, num_classes=3)

    def reviews(self) -> Workload:
        data = load_intents(self.shared, 77, 256, 3000)
        return Workload(self._load_model("movie_review"), *data, epochs=15, num_classes=77)

    def keywords_int8(self) -> Workload:
        def to_spectrogram_shape(images: np.ndarray) -> np.ndarray:
            rows = np.arange(49) * 28 // 49
            columns = np.arange(10) * 2 + 4
            return images[:, rows][:, :, columns] / 8 - 16

        data = load_fashion(3000, to_spectrogram_shape)
        model = self._load_model("kws_ref_model")
        return Workload(model, *data, epochs=3, num_classes=len(CLASSES))
