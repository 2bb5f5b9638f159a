"""`casckpt watch` and `casckpt run`, around trainers that know nothing of casckpt."""
