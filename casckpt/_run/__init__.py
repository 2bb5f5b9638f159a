"""The training loop's side: when to save, background saves and pushes, and resuming."""
