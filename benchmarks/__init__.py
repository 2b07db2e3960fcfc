"""Speed and accuracy benchmarks, whose results are in docs/performance.md.

Run one from the repository's root, for example `python -m benchmarks.steps`. Most read models and
datasets from a folder `shared` beside the checkout.
"""
