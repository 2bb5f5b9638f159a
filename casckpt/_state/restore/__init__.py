"""From a stored tree to objects, with a template or without."""
