"""Faults, kills, damage and full disks, brought about across all layers."""
