"""Private. From the file's graph to a schedule with a memory plan.

Graph -> Program (`lowering`, `passes`) -> Schedule (`schedule`) -> Arena (`memory`).
"""
