"""The built-in templates. Each module lists its schedules as `SCHEDULES`."""
