"""Fuzzes one file parser: `python -m bench.fuzz.files PARSER --seconds N`. Needs `pip install atheris`.

A parser may only refuse a file with `ValueError`, and the tensors plus the rest must rebuild it. A failing
input is written to the current folder as `crash-*`; copy it into tests/data/files to keep it as a test.
"""

import argparse
import contextlib
import io
import math
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["casckpt._files", "pickletools"]):
    from casckpt._files.formats import PARSERS, dcp, parse
    from casckpt._files.formats.layout import CutShortError, StridedView, extents_of, gaps

from tests.files.test_file_parser_costs import dcp_metadata, torch_file

SEEDS = Path(__file__).parents[2] / "tests" / "data" / "files"
DCP_ITEM = torch_file(b"N")


def check_dcp(metadata: bytes) -> None:
    """The metadata is the input. Each file that it names is the same one `torch.save` archive."""
    with contextlib.suppress(ValueError):
        parsed = dcp.Metadata(metadata)
        for name in list(parsed.items):
            parsed.parse(name, io.BytesIO(DCP_ITEM), len(DCP_ITEM))


def check(parser: str, data: bytes) -> None:
    if parser == "dcp":
        return check_dcp(data)
    with contextlib.suppress(ValueError):
        PARSERS[parser](io.BytesIO(data), len(data))
    parsed = None
    with contextlib.suppress(CutShortError):
        parsed = parse(io.BytesIO(data), len(data))
    found = parsed.spans if parsed else []
    tensors = extents_of(found)
    extents = sorted([*tensors, *gaps(tensors, len(data))])
    assert sum(size for _, size in extents) == len(data)
    assert b"".join(data[offset : offset + size] for offset, size in extents) == data
    for tensor in (span.tensor for span in found):
        assert all(StridedView(*view).fits(math.prod(tensor.shape)) for view in tensor.meta.get("views", ()))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parser", choices=[*PARSERS, "dcp"])
    options.add_argument("--seconds", type=int, default=60)
    args = options.parse_args()
    # libFuzzer ends the process itself, so the corpus is kept, and the next run continues from it.
    corpus = Path(tempfile.gettempdir(), f"casckpt-fuzz-{args.parser}")
    corpus.mkdir(exist_ok=True)
    for seed in SEEDS.glob(f"{args.parser}.*"):
        (corpus / seed.name).write_bytes(seed.read_bytes())
    if args.parser == "dcp":
        (corpus / "seed").write_bytes(dcp_metadata(len(DCP_ITEM)))
    limits = [f"-max_total_time={args.seconds}", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
    atheris.Setup([sys.argv[0], *limits, str(corpus)], lambda data: check(args.parser, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
