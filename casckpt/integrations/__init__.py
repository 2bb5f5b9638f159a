"""Adapters for training frameworks. Each imports its framework; this package imports none."""
