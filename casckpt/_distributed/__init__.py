"""Everything about ranks: finding them, talking to them, and saving and resuming together."""
