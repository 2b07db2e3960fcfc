"""Writes all-MiniLM-L6-v2 as a classifier, and its tokenizer.json beside it for your app.

It needs the `hub` extra. `onert-train new minilm` writes the same encoder without a head.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

import onert_train

MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a .circle or .tflite file")
    parser.add_argument("--tokens", type=int, default=32, help="the inputs' sequence length")
    arguments = parser.parse_args()
    file_format = "tflite" if arguments.output.suffix == ".tflite" else "circle"
    model = onert_train.new("minilm", format=file_format, input_size=arguments.tokens)
    model.replace_head(2)
    model.save(arguments.output)
    tokenizer = hf_hub_download(MODEL_ID, "tokenizer.json")
    shutil.copyfile(tokenizer, arguments.output.with_name("tokenizer.json"))


if __name__ == "__main__":
    main()
