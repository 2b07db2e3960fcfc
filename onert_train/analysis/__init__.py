"""Read-only analysis of a model: its parameters, layers, heads and signatures.

A deployed model file is a flat graph of operators and constants. It does not say which constants
are weights, which layer is the classification head or whether the model is a detector. The modules
here infer such facts from the graph. Nothing in this package changes a model.

Tensors are referred to by their index in `Graph.tensors`. A "slot" is a position in an operator's
list of inputs, and a "layer" is an operator with weights, such as a convolution.
"""
