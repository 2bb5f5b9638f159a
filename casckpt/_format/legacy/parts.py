"""Format 2 kept a node's chunks alive with steps of a companion run, one for each rank."""

from casckpt._format.names import MAX_RUN_NAME_BYTES, ManifestName, short_hash
from casckpt._format.record import Record

COMPANION_SUFFIX = ".parts"


def companion_run(run: str) -> str:
    name = f"{run}.parts"
    return name if len(name.encode(errors="surrogatepass")) <= MAX_RUN_NAME_BYTES else f"{short_hash(run, 16)}.parts"


def is_part(name: ManifestName, record: Record | None) -> bool:
    """Whether the step is one of those. A user's own run may have the same name as a companion."""
    return name.run.endswith(".parts") and name.partial and (not record or record.only == ["*"])
