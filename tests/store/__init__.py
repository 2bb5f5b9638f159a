"""A store's history: naming, reading, keeping and removing its steps."""
