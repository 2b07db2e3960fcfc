"""Quantization-aware training (QAT): the forward pass rounds as the written file will.

`convert` quantizes a float model, `init_from_float` improves its starting weights, `fake_quant`
rounds the weights after each step, and `range_observer` adapts the ranges of activations.

Jacob et al. 2018, "Quantization and Training of Neural Networks for Efficient
Integer-Arithmetic-Only Inference".
"""
