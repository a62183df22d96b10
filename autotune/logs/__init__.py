"""Tuning logs: JSON Lines, one trial a line."""
