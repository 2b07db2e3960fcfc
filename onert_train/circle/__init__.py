"""Private. The only code that knows flatbuffers: circle and TFLite files and their metadata."""
