"""Checkpoints that are files, and the parsers that look inside them."""
