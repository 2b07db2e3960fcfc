"""Exports distilgpt2 as a circle file, with its tokenizer's files beside it.

It needs torch, transformers and tico.
"""

import argparse
from pathlib import Path

import tico
import torch
import transformers

NAME = "distilbert/distilgpt2"


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, attn_implementation="eager"
        )

    def forward(self, input_ids):
        count = input_ids.shape[1]
        hidden = torch.full((1, 1, count, count), -1e4).triu(1)
        return self.model(input_ids, attention_mask=hidden, use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=32, help="the length of its input")
    arguments = parser.parse_args()
    example = (torch.ones(1, arguments.tokens, dtype=torch.int32),)
    tico.convert(Logits().eval(), example).save(str(arguments.output))
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(arguments.output.parent)


if __name__ == "__main__":
    main()
