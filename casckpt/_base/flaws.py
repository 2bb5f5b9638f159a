"""What can be wrong with a tensor's values, as the bits that a manifest stores."""

HAS_INF = 1
HAS_NAN = 3
"""It includes `HAS_INF`: nobody looks for an inf beside a NaN."""
IS_EMPTY = 4
