"""Front ends: the features that a device computes from audio before it runs a model."""
