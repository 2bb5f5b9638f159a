"""Format 2 kept a node's chunks alive with steps of a companion run, one for each rank."""

from casckpt._format.names import MAX_RUN_NAME_BYTES, ManifestName, short_hash
from casckpt._format.record import Record

COMPANION_SUFFIX = ".parts"


def companion_run(run: str) -> str:
    """Returns the name of that run's companion."""
    name = run + COMPANION_SUFFIX
    is_too_long = len(name.encode(errors="surrogatepass")) > MAX_RUN_NAME_BYTES
    return short_hash(run, 16) + COMPANION_SUFFIX if is_too_long else name


def is_part(name: ManifestName, record: Record | None) -> bool:
    """Whether the manifest is a step of a companion run. A user's own run may have the same name as one."""
    return name.run.endswith(COMPANION_SUFFIX) and name.partial and (not record or record.only == ["*"])
