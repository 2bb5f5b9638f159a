"""A content-addressed checkpoint store for model training."""
