"""What the tests of several folders share. The benchmarks use some of it too."""
