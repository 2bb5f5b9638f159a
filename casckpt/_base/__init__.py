"""What every layer shares: errors, units, threads."""
