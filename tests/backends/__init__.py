"""Folders, buckets, the Hub and fsspec, each against a server on loopback."""
