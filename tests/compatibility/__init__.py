"""The stores in tests/data, which every release has to open, and the releases that wrote them."""
