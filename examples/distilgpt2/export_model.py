"""Exports distilgpt2 as a circle file, with its tokenizer's files beside it.

It needs torch, transformers and tico.
"""

import argparse
from pathlib import Path

import tico
import torch
import transformers

MODEL_ID = "distilbert/distilgpt2"


class CausalLm(torch.nn.Module):
    """Maps token ids to logits, with a constant causal mask and no KV cache."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL_ID, attn_implementation="eager"
        )

    def forward(self, input_ids):
        length = input_ids.shape[1]
        causal_mask = torch.full((1, 1, length, length), -1e4).triu(1)
        return self.model(input_ids, attention_mask=causal_mask, use_cache=False).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=32, help="the input's sequence length")
    arguments = parser.parse_args()
    example_inputs = (torch.ones(1, arguments.tokens, dtype=torch.int32),)
    tico.convert(CausalLm().eval(), example_inputs).save(str(arguments.output))
    transformers.AutoTokenizer.from_pretrained(MODEL_ID).save_pretrained(arguments.output.parent)


if __name__ == "__main__":
    main()
