"""A run's whole life at random, through the public API and on real threads, against a model of what it saved."""
