"""Private. Runs programs on rows: plans, threads, the front cache, and their memory."""
