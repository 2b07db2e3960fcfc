"""Data loading: from the user's files and arrays to batches that a model can take.

1. The registry finds the `DataFormat` of a path, which reads it into columns. A `Column` is one
   input or target of all samples, as its files hold it.
2. A task wraps each column in a `Feed`, which converts samples to the shape, type and scale of
   one of the model's inputs or outputs (a `Port`).
3. The feeds of a run and the rows that it uses form a `Sampler`, from which batches are read.

Each kind of data has a subpackage: `arrays`, `tabular`, `image`, `audio`, `sensors` and `text`. To
add a format, see `base.py`.
"""
