"""Derives schedules from any definition.

`rewrites` reshape the graph of tensors, and the first that applies is taken. When none does, every rule in
`placements` that can make the next tensor into kernels gives a sketch of its own. `derive` runs both.
"""
