"""Audio data: decoding and resampling audio files, and cutting them into windows."""
