"""From live objects to a tree, and to a snapshot of its tensors."""
