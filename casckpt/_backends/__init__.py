"""Places that keep objects: put, get a range, list, delete."""
