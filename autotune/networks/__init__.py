"""Whole models. Both front ends build a `graph`, and `fusion` gives its products their tails.

For ONNX, `lowering` then turns every node into tasks, and `network` runs those. For PyTorch, only the products
leave its graph.
"""
