"""The `Metric` interface, the metrics that several tasks share, and evaluation results."""
