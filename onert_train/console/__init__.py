"""Presents results to the user: terminal output, plots, JSON reports and prediction files.

Terminal output goes through `Screen`. Nothing here depends on a particular task: a metric brings
its own title, and a `PredictionFormat` its own table rows and drawing.
"""
