"""Private. Samsung ONE's `onert_train`: its files and its output, translated to and from ours."""
