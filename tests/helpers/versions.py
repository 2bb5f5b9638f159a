"""For skipping a test of something that the oldest supported version of a library lacks."""

import re
from importlib import metadata


def version_of(package):
    """Such as `(2, 4, 0)`, without importing the package."""
    return tuple(int(number) for number in re.findall(r"\d+", metadata.version(package))[:3])
