"""Which config runs for a task."""
