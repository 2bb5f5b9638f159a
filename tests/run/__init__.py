"""`Run` in one process: saving, resuming, stopping and reporting."""
