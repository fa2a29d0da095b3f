"""Memory planning, which runs on the scheduled calls and gives every buffer a fixed offset.

`regions` finds the lifetimes and lays out the constants, inputs and outputs. `planner` packs the
activations into one arena, using the algorithms in `placement`.
"""
