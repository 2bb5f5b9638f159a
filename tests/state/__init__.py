"""Capturing and restoring the objects of each framework."""
