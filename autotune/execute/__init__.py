"""Runs programs on arrays. It knows nothing of operators or of how kernels are made."""
