"""The runtime: executes compiled programs on batches of samples, on several threads.

`executable.Executable` is the entry point. It compiles a program, chooses a plan (the threads and
the micro-batch size) that fits into memory, and has the engine's workers run that plan.

A *row* is the index of a sample in a data source. A *lane* is one invocation of the model at the
batch size that is fixed in its file, and a micro-batch is a number of lanes. A *team* is the group
of threads that share each kernel call of one worker.
"""
