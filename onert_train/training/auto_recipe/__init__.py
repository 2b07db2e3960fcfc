"""The automatic recipe: what a run chooses for itself if the user gives no learning rate.

`run_settings` chooses what to compute, before the model is compiled: the frozen layers, the batch
size and the precision. `choose` then sets up the optimizer, and `rollback` watches over the run.
`time_budget` fits the epochs to a time, with or without a learning rate.
"""
