"""Removing steps, and freeing the packs that no step needs."""
