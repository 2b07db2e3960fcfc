"""The input pipeline: how a dataset's columns become the arrays that a model's inputs take.

`binding.bind_inputs` is the entry point. It looks at the model and the first dataset, and returns
an `InputPipeline` that scales, tokenizes and reshapes every later dataset in the same way.
"""
