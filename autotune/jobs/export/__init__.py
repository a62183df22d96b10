"""Writes a chosen kernel as files that need no Python: source, a launch description and, for CUDA, a launcher."""
