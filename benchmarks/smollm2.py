"""SmolLM2-135M-Instruct: its export by litert-torch, and its PyTorch baseline."""

import os
import shutil
import tempfile
from pathlib import Path

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATION_RECIPES = {"float": "", "int8": "dynamic_wi8_afp32", "int4": "dynamic_wi4b32_afp32"}
SEQUENCE_LENGTH = 128

os.environ["USE_HUB_KERNELS"] = "0"


def bundle(weight_type: str, folder: Path) -> Path:
    """Export the model to a LiteRT-LM bundle in `folder`, unless it is there. Return its path."""
    path = folder / f"smollm2_{weight_type}.litertlm"
    if not path.exists():
        from litert_torch.generative.export_hf.export import export

        with tempfile.TemporaryDirectory() as out:
            recipe = QUANTIZATION_RECIPES[weight_type]
            export(
                MODEL_ID, out, prefill_lengths=[64], cache_length=256, quantization_recipe=recipe
            )
            shutil.move(next(Path(out).glob("*.litertlm")), path)
    return path


class PeftBaseline:
    """Trains a causal language model as a peft user would on a CPU: float32, LoRA on all layers."""

    def __init__(
        self, learning_rate: float, threads: int, lora_rank: int, model_id: str = MODEL_ID
    ) -> None:
        import peft
        import torch
        import transformers

        self.torch = torch
        torch.set_num_threads(threads)
        model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
        config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
        self.model = peft.get_peft_model(model, config).eval()
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(trainable, learning_rate, eps=1e-7, fused=True)

    def backward(self, ids, targets) -> float:
        """Compute the gradients without updating, and return the loss."""
        self.optimizer.zero_grad()
        logits = self.model(self.torch.from_numpy(ids), use_cache=False).logits
        loss = self.torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), self.torch.from_numpy(targets).flatten()
        )
        del logits  # The backward pass does not need them, and they would raise the peak memory.
        loss.backward()
        return loss.item()

    def step(self, ids, targets) -> float:
        loss = self.backward(ids, targets)
        self.optimizer.step()
        return loss
