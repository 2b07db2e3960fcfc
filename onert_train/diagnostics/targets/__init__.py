"""`check --target`: what a model file costs in a real runtime, and what that runtime cannot run."""
