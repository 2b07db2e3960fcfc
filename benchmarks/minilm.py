"""A text classifier on all-MiniLM-L6-v2, and its PyTorch baseline.

Run as a script, it converts the classifier to a circle file with Samsung's TICO.
"""

import sys

import torch
import transformers

MODEL_ID = "sentence-transformers/all-MiniLM-L6-v2"
SEQUENCE_LENGTH = 128
NUM_CLASSES = 77


class Classifier(torch.nn.Module):
    """The encoder, mean pooling and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = transformers.AutoModel.from_pretrained(MODEL_ID, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, NUM_CLASSES)
        self.eval()  # The converted file has no dropout either.

    def forward(self, tokens):
        return self.head(self.encoder(input_ids=tokens).last_hidden_state.mean(1))


class MiniLmBaseline:
    """Trains the classifier as a `transformers` user would: with fused attention, and peft."""

    def __init__(self, learning_rate: float, threads: int, lora_rank: int | None) -> None:
        torch.set_num_threads(threads)
        self.model = Classifier()
        if lora_rank:
            import peft

            config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, config).eval()
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(trainable, learning_rate, eps=1e-7, fused=True)

    def step(self, x, labels) -> float:
        self.optimizer.zero_grad()
        logits = self.model(torch.from_numpy(x))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        self.optimizer.step()
        return loss.item()


if __name__ == "__main__":
    import tico

    example_inputs = (torch.ones(1, SEQUENCE_LENGTH, dtype=torch.int32),)
    tico.convert(Classifier(), example_inputs).save(sys.argv[1])
