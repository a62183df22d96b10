"""Measured best records, one file for each device model. jobs.toml regenerates them."""
