from casckpt._codec.transforms import add, find_changes, gather, join, scatter, split, subtract

__all__ = ["add", "find_changes", "gather", "join", "scatter", "split", "subtract"]
