"""Anomaly detection with an autoencoder: a sample's score is its reconstruction error."""
