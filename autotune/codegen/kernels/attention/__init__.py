"""Attention in one kernel, whose scores never leave the registers.

`problem` says what is computed, `work` which block takes which queries and keys, and `softmax` turns a register tile
of scores into weights. A core puts two products around that. With plain `weighing` in its place, they are a narrow MLP.
"""
