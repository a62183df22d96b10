"""One self-contained HTML page about some logs."""
