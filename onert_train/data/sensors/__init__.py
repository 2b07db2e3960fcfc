"""Sensor recordings: rows of readings over time, which a model takes in windows."""
