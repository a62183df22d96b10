"""The definition language: expressions, their types and bounds, and the reference."""
