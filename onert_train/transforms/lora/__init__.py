"""Low-rank adaptation (LoRA): train `weights + up @ down` while the weights stay frozen.

`targets` decides which weights can take an adapter, `merging` folds trained adapters into the
weights, and `adapter_file` saves and loads adapters without the base model.

Hu et al., 2021, "LoRA: Low-Rank Adaptation of Large Language Models".
"""
