"""A run and its remotes: what is pushed, when, and what happens if that fails."""
