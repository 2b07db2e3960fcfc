"""Channel pruning, and the budgets for a model's size and arena.

`input_moments` measures what each layer reads, `ranking` orders the channels of each group,
`allocation` shares the pruning among the groups, and `prune` joins these steps.
"""
