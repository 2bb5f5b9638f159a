from casckpt._codec.transforms import add, join, split, subtract

__all__ = ["add", "join", "split", "subtract"]
