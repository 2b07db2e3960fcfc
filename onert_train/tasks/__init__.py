"""Private. What a model is to learn from its data: losses, metrics, and a module per job.

`infer_task` does all the guessing. The `Task` that it returns binds further data the same way.
"""
