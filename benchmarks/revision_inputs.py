"""The tiny models and datasets that the cases of `revision_cases` read.

This is the only benchmark module that imports the test suite's builders.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from onert_train import Data, GraphBuilder, Model, Settings, load
from tests.builders.language_models import (
    FACTS,
    VOCAB_SIZE,
    WORDS,
    make_full_sequence_model,
    make_kv_cache_model,
    write_bundle,
    write_chats,
)
from tests.builders.task_datasets import (
    write_audio_dataset,
    write_detection_dataset,
    write_segmentation_dataset,
    write_text_dataset,
)
from tests.builders.task_models import (
    make_audio_classifier,
    make_mediapipe_detector,
    make_segmenter,
    make_ssd,
    make_text_classifier,
    make_yolo,
)
from tests.graph.subgraph_models import branching, streaming_model, two_signatures, while_loop_rnn
from tests.number_types import convert_model
from tests.support import SHARED, blobs, cnn, dense, mlp, normal

CLASS_NAMES = np.array(["ant", "bee", "cat", "dog"])
IMAGE_COLOURS = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60)]
PRETRAINING = Settings(epochs=20, learning_rate=0.02, threads=1)
CONVERTER_MODELS = (
    "keras_cnn_flatten",
    "keras_siamese_two_heads",
    "keras_unet",
    "tico_decoder",
    "knift_float",
    "kws_ref_model",
    "pretrainedResnet",
    "pretrainedResnet_quant",
    "face_detection_short_range",
)


def pretrained(model: Model, data: Data) -> Model:
    model.fit(data, PRETRAINING)
    return model


def write_vectors() -> None:
    """Write dense networks, and arrays and tables of 6 features for them."""
    x, y = blobs(120)
    np.savez("blobs.npz", x=x, y=y)
    np.savez("few.npz", x=x[:15], y=y[:15])
    np.savez("one_hot.npz", x=x, y=np.eye(3, dtype=np.float32)[y])
    np.savez("multi_label.npz", x=x, y=(x[:, :3] > 0).astype(np.uint8))
    np.savez("noisy.npz", x=x, y=np.random.default_rng(0).permutation(y))
    np.savez("values.npz", x=x, y=np.sin(x[:, :3]))
    np.save("x.npy", x)
    np.save("y.npy", y)
    x.tofile("x.bin")
    np.eye(3, dtype=np.float32)[y].tofile("y.bin")
    np.save("sines.npy", np.sin(x[:, :2]))
    np.save("is_anomaly.npy", (y == 2).astype(int))
    np.save("sample_weights.npy", np.arange(120) % 4 / 2)
    write_table("table.csv", x, CLASS_NAMES[y])
    write_table("values.csv", x, np.sin(x[:, 0]))
    more_x, more_y = blobs(120, classes=4)
    write_table("four_classes.csv", more_x, CLASS_NAMES[more_y])
    write_table("fourth_class.csv", more_x[more_y == 3], CLASS_NAMES[more_y[more_y == 3]])

    mlp().save("mlp.tflite")
    mlp(format="circle").save("mlp.circle")
    mlp(activation=None).save("linear_output.tflite")
    mlp((6, 16, 3), None).save("linear_output_2.tflite")
    mlp(activation="LOGISTIC").save("sigmoid.tflite")
    mlp((6, 8, 1), None).save("one_output.tflite")
    mlp((6, 3, 6), None).save("autoencoder.tflite")
    named = Data(x, y, labels=CLASS_NAMES[:3].tolist())
    pretrained(mlp((6, 16, 3)), named).save("trained.tflite")

    builder = GraphBuilder()
    features = dense(builder, builder.input((1, 6), name="x"), 8, activation="RELU")
    classes = builder.op("SOFTMAX", dense(builder, features, 3, 1), name="classes")
    values = dense(builder, features, 2, 2, name="values")
    builder.build(classes, values, format="tflite").save("two_heads.tflite")


def write_table(name: str, features: np.ndarray, labels: np.ndarray) -> None:
    lines = ["a,b,c,d,e,f,label"]
    for row, label in zip(features, labels, strict=True):
        lines.append(",".join(map(str, [*row, label])))
    Path(name).write_text("\n".join(lines) + "\n")


def write_image_folder(name: str, classes: range) -> None:
    rng = np.random.default_rng(0)
    for index in classes:
        folder = Path(name, CLASS_NAMES[index])
        folder.mkdir(parents=True)
        for number in range(12):
            pixels = rng.normal(IMAGE_COLOURS[index], 30, (20, 24, 3)).clip(0, 255)
            suffix = "png" if number % 2 else "jpg"
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.{suffix}")


def write_images() -> None:
    """Write a small CNN in each number type, and images for it as arrays and as folders."""
    x, y = blobs(48, (12, 12, 3))
    np.savez("images.npz", x=x, y=y)
    np.save("images.npy", x)
    write_image_folder("photos", range(3))
    write_image_folder("new_photos", range(3, 4))
    cnn().save("cnn.tflite")
    pretrained(cnn(), Data.open("photos", input_range="-1..1")).save("photo_cnn.tflite")
    model = pretrained(cnn(), Data(x, y))
    model.save("trained_cnn.tflite")
    for number_type in "int8", "uint8", "int16", "float16":
        convert_model(model, number_type, x).save(f"cnn_{number_type}.tflite")
    cnn(size=96).save("large_cnn.tflite")
    large_x, large_y = blobs(32, (96, 96, 3))
    np.savez("large_images.npz", x=large_x, y=large_y)


def write_task_inputs() -> None:
    """Write models and data for detection, segmentation, audio, text and sequences."""
    for layout in "voc", "coco", "yolo":
        write_detection_dataset(Path(layout), layout, counts=(12, 4))
    write_segmentation_dataset(Path("masks"))
    palette = np.uint8([(0, 0, 0), (0, 0, 255), (255, 0, 0)])
    write_segmentation_dataset(Path("colour_masks"), lambda classes: palette[classes])
    write_audio_dataset(Path("audio"), ((8000, 1, "wav"), (16000, 2, "flac")))
    write_text_dataset(Path("text"))
    np.savez("sequences.npz", x=normal(24, 5, 3), y=np.arange(24) % 2)
    np.savez("frames.npz", x=normal(24, 3), y=np.arange(24) % 2)
    models = {
        "ssd": make_ssd(),
        "ssd_two_classes": make_ssd(classes=2),
        "mediapipe": make_mediapipe_detector(),
        "yolo": make_yolo(),
        "segmenter": make_segmenter(),
        "segmenter_three_classes": make_segmenter(classes=3),
        "argmax_segmenter": make_segmenter(output_op="ARG_MAX", is_transposed=True),
        "audio": make_audio_classifier(),
        "text": make_text_classifier(),
        "streaming": streaming_model(),
        "loop": while_loop_rnn(),
        "branch": branching(),
        "signatures": two_signatures(),
    }
    for name, model in models.items():
        model.save(f"{name}.tflite")
    for name, data in ("ssd", "voc"), ("segmenter", "masks"):
        settings = Settings(num_classes="auto", epochs=8, batch_size=4, learning_rate=0.01)
        models[name].fit(data, settings)
        models[name].save(f"trained_{name}.tflite")


def write_language_inputs() -> None:
    for bits in 32, 8, 4:
        write_bundle(Path(f"llama{bits}.litertlm"), make_kv_cache_model(bits=bits))
    Path("qwen.tflite").write_bytes(make_kv_cache_model("qwen3"))
    Path("gemma_sequence.tflite").write_bytes(make_full_sequence_model("gemma", bits=8))
    write_chats(Path("prompts.jsonl"))
    with Path("chats.jsonl").open("w") as file:
        for subject, colour in FACTS.items():
            messages = [
                {"role": "system", "content": "be brief"},
                {"role": "user", "content": f"what colour is the {subject} ?"},
                {"role": "assistant", "content": colour},
            ]
            print(json.dumps({"messages": messages}), file=file)
    Path("corpus.txt").write_text(" ".join(WORDS * 3))
    np.save("tokens.npy", np.random.default_rng(0).integers(0, VOCAB_SIZE, (8, 13)))


def write_converter_inputs() -> None:
    """Copy models that real converters wrote, and write random data for the classifiers."""
    for name in CONVERTER_MODELS:
        path = next(SHARED.glob(f"models/*/{name}.*"))
        shutil.copyfile(path, path.name)
    for name in "keras_cnn_flatten", "kws_ref_model", "pretrainedResnet":
        x, y = blobs(24, load(f"{name}.tflite").inputs[0].shape[1:], classes=4)
        np.savez(f"{name}.npz", x=128 + 30 * x if "Resnet" in name else x, y=y)


def write_inputs(folder: Path) -> None:
    """Fill `folder` anew. It becomes the working directory."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_vectors()
    write_images()
    write_task_inputs()
    write_language_inputs()
    write_converter_inputs()
