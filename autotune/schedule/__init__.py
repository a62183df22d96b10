"""Schedules: knobs, the spaces they span, and the registry of templates."""
