"""What a model's outputs mean, and where a loss can attach to them.

`description` gathers this for a task, from `activations` (the logits before a softmax or sigmoid)
and `discrete` (the scores before an ArgMax or threshold). `class_names` and `head_size` match the
data's classes to the model's.
"""
