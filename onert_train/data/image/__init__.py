"""Image data: decoding, caching and augmenting images, and their boxes and masks."""
