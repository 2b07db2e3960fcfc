"""Private. From files to batches.

Files open as columns (`arrays`, `tables`, `images`, `samples`), which `Data` collects. Fitted to a
model's ports (`inputs`, `targets`), each becomes a feed, and the feeds of a run are its `Source`.
"""
