"""Copying checkpoints between stores, and repairing one store from another."""
