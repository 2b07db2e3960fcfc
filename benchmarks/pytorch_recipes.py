"""Fine-tunes MobileNetV2 or MiniLM as a competent PyTorch user would, and prints JSON.

The arguments are `images` or `texts`, and the data's folder. Both recipes train all layers for five
epochs of AdamW at batch size 32, with a one-cycle schedule and label smoothing. Images get random
crops and flips, and texts are padded to the longest of their batch.
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

IMAGE_MODEL_ID = "mobilenetv2_100.ra_in1k"
EPOCHS = 5
BATCH_SIZE = 32
MAX_TOKENS = 32  # As in the file that onert-train trains.


def prepare_images(folder: Path):
    """Return the model, the training and validation loaders, and the learning rate."""
    import timm
    from torchvision import datasets, transforms

    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    normalize = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    augment = [transforms.RandomResizedCrop(224, (0.5, 1)), transforms.RandomHorizontalFlip()]
    training = datasets.ImageFolder(folder / "train", transforms.Compose(augment + normalize))
    resize = transforms.Resize((224, 224))
    validation = datasets.ImageFolder(folder / "val", transforms.Compose([resize, *normalize]))
    model = timm.create_model(IMAGE_MODEL_ID, pretrained=True)
    # timm's own new head starts with large weights, from which five epochs do not recover.
    model.classifier = torch.nn.Linear(model.num_features, len(training.classes))

    def collate(samples):
        images, labels = torch.utils.data.default_collate(samples)
        return {"x": images.contiguous(memory_format=torch.channels_last)}, labels

    return (
        model.to(memory_format=torch.channels_last),
        DataLoader(training, BATCH_SIZE, shuffle=True, collate_fn=collate),
        DataLoader(validation, BATCH_SIZE, collate_fn=collate),
        1e-3,
    )


def prepare_texts(folder: Path):
    """Return the model, the training and validation loaders, and the learning rate."""
    import transformers

    from .minilm import MODEL_ID

    splits = []
    for name in "train", "val":
        with (folder / f"{name}.csv").open(newline="") as file:
            splits.append(list(csv.reader(file))[1:])
    classes = sorted({label for _, label in splits[0]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_ID)

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = transformers.AutoModel.from_pretrained(MODEL_ID, add_pooling_layer=False)
            self.head = torch.nn.Linear(self.encoder.config.hidden_size, len(classes))

        def forward(self, **tokens):
            mask = tokens["attention_mask"][..., None]
            return self.head((self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    def collate(rows):
        texts = [text for text, _ in rows]
        tokens = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        return tokens, torch.tensor([classes.index(label) for _, label in rows])

    return (
        Classifier(),
        DataLoader(splits[0], BATCH_SIZE, shuffle=True, collate_fn=collate),
        DataLoader(splits[1], BATCH_SIZE, collate_fn=collate),
        3e-4,
    )


def main() -> None:
    torch.manual_seed(0)
    prepare = prepare_images if sys.argv[1] == "images" else prepare_texts
    model, training, validation, learning_rate = prepare(Path(sys.argv[2]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, EPOCHS * len(training), pct_start=0.1
    )
    model.train()
    for _ in range(EPOCHS):
        for inputs, labels in training:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(**inputs), labels, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            schedule.step()
    ended = time.time()
    model.eval()
    with torch.no_grad():
        hits = [model(**inputs).argmax(1) == labels for inputs, labels in validation]
    print(json.dumps({"accuracy": torch.cat(hits).double().mean().item(), "ended": ended}))


if __name__ == "__main__":
    main()
