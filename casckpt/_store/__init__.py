"""Checkpoints in and out of a backend: saving, reading, copying, rotation and collection."""
