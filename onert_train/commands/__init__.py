"""The subcommands of `onert-train`: their options, and the functions that run them.

`options` and `parsing` define the command line without importing NumPy. `arguments` turns parsed
options into the library's objects. Each subcommand is a function `run_<name>(options)`.
"""
