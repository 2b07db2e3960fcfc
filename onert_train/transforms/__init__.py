"""Transformations from one model to another, and from a model to its file.

This package replaces heads (`head`), converts between number types (`quantization`), merges LoRA
adapters (`lora`), selects the parameters to train (`freezing`, `trainable`) and writes the result
(`export`). A transformation returns a new `Graph` or `ModelState` and leaves its argument as it is.
Existing tensors keep their indices, unless it writes a new file, as pruning does.
"""
