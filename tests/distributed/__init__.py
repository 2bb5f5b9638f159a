"""Several ranks, on one disk or on nodes that share none."""
