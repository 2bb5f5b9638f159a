"""Every other URL, through the driver that fsspec has for it."""
