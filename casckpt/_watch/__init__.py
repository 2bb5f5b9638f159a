"""Keeps images of the folder that another program writes to: `casckpt watch` and `casckpt run`."""
