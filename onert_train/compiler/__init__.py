"""The compiler: turns a model's graph into forward and backward steps with a memory plan.

The stages, with the modules that build them:

1. `Program` (`lowering`): the graph with known shapes, folded constants and unrolled loops.
2. An optimized `Program` (`passes`): operators are fused or replaced by faster ones.
3. `Schedule` (`schedule`): the forward steps, then the backward steps (reverse-mode autodiff).
4. `Arena` (`arena`): an offset for each intermediate value in one block of memory.

Two terms occur throughout. A *lane* is one invocation of the model at the batch size that is fixed
in its file; every array has an extra leading axis of lanes. A *slot* is the position of an input
among an operator's inputs.
"""
