"""all-MiniLM-L6-v2 with a classifier on its mean: in PyTorch, with peft, and through TICO."""

import sys

import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS, CLASSES = 128, 77


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, CLASSES)
        self.eval()  # The file has no dropout.

    def forward(self, tokens):
        return self.head(self.encoder(input_ids=tokens).last_hidden_state.mean(1))


class Peer:
    """As its users train it: the model of `transformers`, with its fused attention."""

    def __init__(self, rate: float, threads: int, rank: int | None) -> None:
        torch.set_num_threads(threads)
        self.model = Classifier()
        if rank:
            import peft

            config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
            self.model = peft.get_peft_model(self.model, config).eval()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(trained, rate, eps=1e-7, fused=True)

    def step(self, x, labels) -> float:
        self.optimizer.zero_grad()
        logits = self.model(torch.from_numpy(x))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        self.optimizer.step()
        return loss.item()


if __name__ == "__main__":
    import tico

    tico.convert(Classifier(), (torch.ones(1, TOKENS, dtype=torch.int32),)).save(sys.argv[1])
