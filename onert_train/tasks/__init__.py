"""What a model learns from its data: one package per task, and the parts that tasks share.

`registry` lists the tasks, and `base.Task` says what each one implements. Binding a task to a model
and a dataset gives a `BoundTask`, which is all that training and evaluation know of it.
"""
