"""Operators on tensors of any element type, each written once as a `compute` node for both front ends.

Each takes the graph first. Axes count from the front, and lengths may be sizes.
"""
