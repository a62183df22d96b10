"""Unattended tuning: trials go to a history, and only what proves itself goes to the hub of best records."""
