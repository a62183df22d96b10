"""Checks and times programs. It knows nothing of operators or schedules."""
