"""One view of a store, and the only code that reads or writes its chunks."""
