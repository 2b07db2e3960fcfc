"""Exports all-MiniLM-L6-v2 as a circle classifier, with its tokenizer.json beside it.

It needs torch, transformers and tico.
"""

import argparse
from pathlib import Path

import tico
import torch
import transformers

MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"


class Classifier(torch.nn.Module):
    """The encoder, mean pooling over the real tokens, and a head for `--num-classes` to replace."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(
            MODEL_ID, add_pooling_layer=False, attn_implementation="eager"
        )
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask.float()
        attention_bias = (mask[:, None, None, :] - 1) * 1e4
        tokens = self.encoder.encoder(self.encoder.embeddings(input_ids), attention_bias)[0]
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=32, help="the inputs' sequence length")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    example_inputs = tuple(torch.ones(1, arguments.tokens, dtype=torch.int32) for _ in range(2))
    tico.convert(Classifier().eval(), example_inputs).save(str(arguments.output))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_ID).backend_tokenizer
    tokenizer.save(str(arguments.output.with_name("tokenizer.json")))


if __name__ == "__main__":
    main()
