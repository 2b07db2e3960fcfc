"""The intermediate representation (IR) of a model, and the definitions of its operators.

- `ir` holds the graph as the file stores it, and `value` a tensor of a compiled program.
- `ops` holds each operator: its checks, forward pass, gradient and quantization constraints.
- `storage` and `bit_packing` convert between stored constants and real values.
- `validation` checks a file's subgraphs, `inlining` inlines them into one graph, and `write_back`
  writes edits back to them.
"""
