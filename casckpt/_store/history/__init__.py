"""The checkpoints of a run: how they follow each other, what refs mean, and which a policy keeps."""
