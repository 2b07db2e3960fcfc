"""Private. The graph as the file states it, and in `ops/` every fact about each operator."""
