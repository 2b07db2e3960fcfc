"""Tiny datasets for each task: red and blue rectangles with boxes or masks, tones, and reviews.

An object in an image is a tuple (class index, left, top, right, bottom), in pixels.
"""

import json

import numpy as np

from tests.support import require

OBJECT_CLASSES = ["blue", "red"]
OBJECT_COLOURS = [(20, 40, 230), (230, 40, 20)]
SCENE_SIZE = (64, 48)  # Width and height.
COCO_FIRST_CATEGORY_ID = 7  # Not 0 or 1, so that a reader cannot take ids for class indices.
REVIEW_TOKENS = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]"],
    *["the", "a", "is", "was", "very", "good", "fine", "bad", "poor", "film", "##s", "!"],
]
VOCAB_SIZE = 40


def generate_scenes(count, seed=0):
    """Yield `count` pairs of an image and its one or two objects, which do not overlap."""
    rng = np.random.default_rng(seed)
    image_width, image_height = SCENE_SIZE
    half_width = image_width // 2
    for row in range(count):
        image = rng.integers(100, 140, (image_height, image_width, 3), np.uint8)
        objects = []
        for number in range(1 + row % 2):
            class_index = (row // 2 + number) % 2
            half = (number + row // 4) % 2
            width, height = rng.integers(14, 24, 2).tolist()
            left = half_width * half + int(rng.integers(half_width - width))
            top = int(rng.integers(image_height - height))
            image[top : top + height, left : left + width] = OBJECT_COLOURS[class_index]
            objects.append((class_index, left, top, left + width, top + height))
        yield image, objects


def write_file(path, content):
    """Write a string, a pixel array or a PIL image to `path`, creating folders. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, np.ndarray):
        require("PIL.Image").fromarray(content).save(path)
    else:
        content.save(path)
    return path


def to_voc_xml(objects, size=SCENE_SIZE):
    """Return the Pascal VOC annotation of one image."""
    width, height = size
    lines = [f"<annotation><size><width>{width}</width><height>{height}</height></size>"]
    for class_index, left, top, right, bottom in objects:
        lines += [
            f"<object><name>{OBJECT_CLASSES[class_index]}</name>",
            f"<bndbox><xmin>{left}</xmin><ymin>{top}</ymin>",
            f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>",
        ]
    return "\n".join([*lines, "</annotation>"])


def to_yolo_text(objects):
    """Return the YOLO label file of one image: class, centre and size, relative to the image."""
    width, height = SCENE_SIZE
    text = ""
    for class_index, left, top, right, bottom in objects:
        centre = f"{(left + right) / 2 / width} {(top + bottom) / 2 / height}"
        size = f"{(right - left) / width} {(bottom - top) / height}"
        text += f"{class_index} {centre} {size}\n"
    return text


def to_coco_box(left, top, right, bottom):
    return [left, top, right - left, bottom - top]


def to_coco_json(objects_by_file):
    """Return the COCO annotation file for a mapping from image file names to their objects."""
    images = []
    annotations = []
    for image_id, (file_name, objects) in enumerate(objects_by_file.items()):
        images.append({"id": image_id, "file_name": file_name})
        for class_index, *box in objects:
            category_id = COCO_FIRST_CATEGORY_ID + class_index
            annotations.append(
                {"image_id": image_id, "category_id": category_id, "bbox": to_coco_box(*box)}
            )
    categories = [{"id": 0, "name": "background"}]
    categories += [
        {"id": i, "name": name} for i, name in enumerate(OBJECT_CLASSES, COCO_FIRST_CATEGORY_ID)
    ]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def write_detection_dataset(root, layout="voc", counts=(24, 8)):
    """Write a detection dataset in the folder layout of a labelling tool, and return `root`.

    `counts` is the number of training images and, optionally, of validation images.
    """
    for seed, (split, count) in enumerate(zip(("train", "val"), counts, strict=False)):
        image_folder = {
            "voc": "JPEGImages",
            "roboflow voc": "valid" if split == "val" else "train",
            "yolo": f"images/{split}",
            "roboflow yolo": f"{split}/images",
            "coco": f"{split}2017",
            "roboflow coco": split,
            "model maker": f"{split}/images",
        }[layout]
        objects_by_stem = {}
        for row, (image, objects) in enumerate(generate_scenes(count, seed)):
            stem = f"{split[0]}{row:02}"
            objects_by_stem[stem] = objects
            write_file(root / image_folder / f"{stem}.png", image)
            if "voc" in layout:
                label_folder = image_folder.replace("JPEGImages", "Annotations")
                write_file(root / label_folder / f"{stem}.xml", to_voc_xml(objects))
            elif "yolo" in layout:
                label_folder = image_folder.replace("images", "labels")
                write_file(root / label_folder / f"{stem}.txt", to_yolo_text(objects))
        coco = to_coco_json({f"{stem}.png": objects for stem, objects in objects_by_stem.items()})
        index_name, index_text = {
            "voc": (f"ImageSets/Main/{split}.txt", "\n".join(objects_by_stem)),
            "roboflow voc": ("README.txt", "Exported."),
            "yolo": ("data.yaml", "names:\n  0: blue\n  1: red\n"),
            "roboflow yolo": ("data.yaml", "train: ../train/images\nnames: ['blue', 'red']"),
            "coco": (f"annotations/instances_{split}2017.json", coco),
            "roboflow coco": (f"{split}/_annotations.coco.json", coco),
            "model maker": (f"{split}/labels.json", coco),
        }[layout]
        write_file(root / index_name, index_text)
    return root


def draw_mask(objects):
    """Return the class of each pixel: 0 for the background, or the object's class index plus 1."""
    width, height = SCENE_SIZE
    mask = np.zeros((height, width), np.uint8)
    for class_index, left, top, right, bottom in objects:
        mask[top:bottom, left:right] = class_index + 1
    return mask


def write_segmentation_dataset(root, encode=lambda mask: mask, count=12, mask_path="masks/{}.png"):
    """Write a segmentation dataset and return `root`. `encode` turns a mask into its image."""
    for row, (image, objects) in enumerate(generate_scenes(count)):
        write_file(root / f"images/{row:02}.png", image)
        write_file(root / mask_path.format(f"{row:02}"), encode(draw_mask(objects)))
    return root


def make_tone(frequency, seconds, sample_rate):
    """Return the waveform of a sine tone."""
    return 0.5 * np.sin(
        2 * np.pi * frequency * np.arange(round(seconds * sample_rate)) / sample_rate
    )


def write_audio_dataset(root, encodings=((8000, 1, "wav"),), clips_per_class=6):
    """Write class folders of high and low tones of growing length, and return `root`.

    The clips cycle through `encodings`: tuples of sample rate, channel count and file suffix.
    """
    for class_name, frequency in ("high", 1900), ("low", 300):
        (root / class_name).mkdir(parents=True)
        for row in range(clips_per_class):
            sample_rate, channels, suffix = encodings[row % len(encodings)]
            waveform = make_tone(frequency + 10 * row, 0.03 + 0.06 * row, sample_rate)
            audio = waveform[:, None].repeat(channels, 1)
            require("soundfile").write(root / class_name / f"{row}.{suffix}", audio, sample_rate)
    return root


def make_reviews():
    """Return twelve film reviews as (text, label) pairs."""
    templates = "The film is {}!", "A very {} film", "the films was {}, very"
    labels = {"good": "up", "fine": "up", "bad": "down", "poor": "down"}
    return [(template.format(word), labels[word]) for template in templates for word in labels]


def write_text_dataset(root):
    """Write reviews.csv and its tokenizer (vocab.txt and tokenizer.json). Return the CSV path."""
    tokens = REVIEW_TOKENS + [f"[unused{i}]" for i in range(VOCAB_SIZE - len(REVIEW_TOKENS))]
    write_file(root / "vocab.txt", "\n".join(tokens))
    tokenizer = {
        "version": "1.0",
        "padding": {"strategy": {"Fixed": 100}, "pad_id": 0},
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 99,
        },
    }
    write_file(root / "tokenizer.json", json.dumps(tokenizer))
    rows = "".join(f'"{text}",{label}\n' for text, label in make_reviews())
    return write_file(root / "reviews.csv", "text,label\n" + rows)


MOTIONS = ("shake", "wave")


def make_motion(name, rows, seed):
    """Return accelerometer readings that swing fast for "shake", and slowly for "wave"."""
    rng = np.random.default_rng(seed)
    angles = np.arange(rows)[:, None] * (1.5 if name == "shake" else 0.3) + rng.uniform(0, 6, 3)
    return (np.sin(angles) + rng.normal(0, 0.05, (rows, 3))).round(4)


def format_readings(values):
    return "\n".join(",".join(f"{value:.15g}" for value in row) for row in values)


def write_recordings(root, rows=60):
    """Write a folder of eight CSV files for each of `MOTIONS`."""
    for name in MOTIONS:
        for seed in range(8):
            readings = format_readings(make_motion(name, rows, seed))
            write_file(root / name / f"{seed}.csv", f"ax,ay,az\n{readings}")
    return root


def make_word(frequency, seed):
    """Return a third of a second at 16 kHz, in which a tone swells and fades."""
    rng = np.random.default_rng(seed)
    tone = make_tone(frequency * rng.uniform(0.95, 1.05), 1 / 3, 16_000)
    return tone * np.hanning(len(tone)) * rng.uniform(0.2, 0.5)


def write_words(root, clips_per_class=8):
    """Write the wake word `alexa`, which is a tone of 2 kHz, and `other` tones."""
    for seed in range(clips_per_class):
        for name, frequency in ("alexa", 2000), ("other", (300, 700)[seed % 2]):
            (root / name).mkdir(parents=True, exist_ok=True)
            require("soundfile").write(
                root / name / f"{seed}.wav", make_word(frequency, seed), 16_000
            )
    return root


def write_stream(path, frequencies, gap_seconds=2):
    """Write words with faint noise. Word n starts at `gap_seconds * (n + 1)`."""
    audio = np.random.default_rng(0).normal(0, 0.002, 16_000 * gap_seconds * (len(frequencies) + 1))
    for index, frequency in enumerate(frequencies):
        word = make_word(frequency, 100 + index)
        audio[16_000 * gap_seconds * (index + 1) :][: len(word)] += word
    path.parent.mkdir(parents=True, exist_ok=True)
    require("soundfile").write(path, audio, 16_000)
    return path
