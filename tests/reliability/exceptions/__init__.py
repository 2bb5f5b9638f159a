"""Raises an exception at the entry of one of casckpt's functions, and then goes on with the same objects."""
