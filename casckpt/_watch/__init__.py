"""Keeps the checkpoints that another program writes into a folder: `casckpt watch` and `casckpt run`."""
