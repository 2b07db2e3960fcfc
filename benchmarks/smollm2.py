"""SmolLM2-135M-Instruct: exported by litert-torch, and trained by PyTorch with peft."""

import os
import shutil
import tempfile
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = {"float": "", "int8": "dynamic_wi8_afp32", "int4": "dynamic_wi4b32_afp32"}
TOKENS = 128

os.environ["USE_HUB_KERNELS"] = "0"


def bundle(kind: str, folder: Path) -> Path:
    if not (path := folder / f"smollm2_{kind}.litertlm").exists():
        from litert_torch.generative.export_hf.export import export

        with tempfile.TemporaryDirectory() as out:
            recipe = RECIPES[kind]
            export(NAME, out, prefill_lengths=[64], cache_length=256, quantization_recipe=recipe)
            shutil.move(next(Path(out).glob("*.litertlm")), path)
    return path


class Peer:
    """As its users train it on a processor: in float32, with an adapter beside each inner layer."""

    def __init__(self, rate: float, threads: int, rank: int, name: str = NAME) -> None:
        import peft
        import torch
        import transformers

        self.torch = torch
        torch.set_num_threads(threads)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        self.model = peft.get_peft_model(model, config).eval()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(trained, rate, eps=1e-7, fused=True)

    def backward(self, ids, targets) -> float:
        self.optimizer.zero_grad()
        logits = self.model(self.torch.from_numpy(ids), use_cache=False).logits
        loss = self.torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), self.torch.from_numpy(targets).flatten()
        )
        del logits
        loss.backward()
        return loss.item()

    def step(self, ids, targets) -> float:
        loss = self.backward(ids, targets)
        self.optimizer.step()
        return loss
