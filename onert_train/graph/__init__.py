"""Private. From the file's graph to a schedule with a memory plan.

Graph (`ir`) -> Program (`lowering`, `passes`) -> Schedule (`schedule`) -> Arena (`memory`).
"""
