"""Whole jobs built on the layers below: benchmarks against vendor libraries."""
