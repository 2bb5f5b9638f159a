"""One adapter for each framework. `registry` finds those that are in use."""
