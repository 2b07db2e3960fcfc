"""Conversions between float32 and the reduced-precision types that model files store.

`post_training` quantizes a float model, `dequantize` converts a model to float32, and `requantize`
stores trained float weights in a model's existing types. `stochastic_rounding` and
`error_compensation` round in ways that lose less of an update than rounding to nearest.
"""
