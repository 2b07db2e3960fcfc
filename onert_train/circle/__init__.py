"""Reading and writing of model files: TFLite, and circle, Samsung ONE's extension of that format.

`reader.read_model` turns a file's bytes into graphs, and `writer.write_model` writes edited graphs
back. The other modules handle the metadata in a model and the containers around one (nnpackages,
LiteRT-LM bundles, appended zips). No other package parses or builds FlatBuffers.

Error messages here call the file "it"; the caller puts the file's name in front of them.
"""
