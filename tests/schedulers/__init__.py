"""The examples on real schedulers. pytest does not find these files by itself: see .ci/schedulers.mk."""
