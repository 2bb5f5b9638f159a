"""A deterministic simulator that runs the store's real code in several pretended processes at once."""
