"""Whole models. Both front ends build a `graph`, and `fusion` decides which nodes share a kernel.

For ONNX, `lowering` then turns every node into tasks, and `network` runs those. For PyTorch, only the products
leave its graph.
"""
