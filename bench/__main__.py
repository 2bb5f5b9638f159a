"""`python -m bench [PART...]`: Markdown tables on stdout, progress on stderr, JSON in the cache.

A part is a module of this package with `measure(options)` and `report(results)`.
"""

import importlib
import json
import platform
import time
import traceback
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import click

from bench import pages
from bench.harness import Options, Results, log
from bench.tools import THREADS, TOOLS
from bench.workloads import CACHE, WORKLOADS

PARTS_OF_THE_PAGE = ("peers", "sizes", "chains", "loads", "remote", "follower", "loop", "memory")
"""What runs by default: all of docs/reference/performance.md."""
PARTS = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef report(" in path.read_text())
CHARTS = {"peers": "docs/images/performance.svg", "resumes": "docs/images/compact.svg"}
PACKAGES = (
    *("casckpt", "torch", "safetensors", "fastsafetensors", "runai-model-streamer", "orbax-checkpoint", "moonclip"),
    *("zipnn", "fireworks-delta-compression", "boto3"),
)


class Several(click.Choice):
    """Some of the choices, separated by commas."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, ...]:
        return tuple(click.Choice.convert(self, item.strip(), param, ctx) for item in value.split(",") if item)


def _machine() -> str:
    cpu = dict(line.split("\t: ", 1) for line in Path("/proc/cpuinfo").read_text().splitlines() if "\t: " in line)
    versions = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    software = ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    processor = cpu.get("model name", platform.machine())
    return f"{THREADS} CPUs ({processor}), Python {platform.python_version()}, {software}"


def _results_path(part: str, options: Options) -> Path:
    """A narrowed or quick run never replaces the results of a full one."""
    return CACHE / "results" / (f"{part}.json" if options == Options() else f"{part}-narrowed.json")


def _run(part: str, options: Options, reuse: bool, write: bool) -> None:
    module = importlib.import_module(f"bench.{part}")
    path = _results_path(part, options)
    if not reuse:
        start = time.perf_counter()
        results: Results = module.measure(options)
        elapsed = time.perf_counter() - start
        record = {"machine": _machine(), "options": asdict(options), "seconds": elapsed, "results": results}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1))
        log(f"{part}: took {elapsed:.0f} s, results in {path}")
    record = json.loads(path.read_text())
    results, tables = record["results"], "\n\n".join(module.report(record["results"]))
    caveat = " A quick run: the targets are meant for the full sizes." if record["options"]["quick"] else ""
    print(f"## {part}", f"{record['machine']}.{caveat}", tables, sep="\n\n", end="\n\n", flush=True)
    if write and part in PARTS_OF_THE_PAGE:
        pages.fill(pages.PERFORMANCE, part, tables)
        pages.fill(pages.PERFORMANCE, "machine", f"{record['machine']}.")
    if write and part == "peers":
        pages.fill(pages.README, "headline", module.headline(results))
    if write and part in CHARTS:
        getattr(importlib.import_module("bench.chart"), f"draw_{part}")(results, pages.ROOT / CHARTS[part])


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--quick", is_flag=True, help="Small sizes, to check that a part runs.")
@click.option("--samples", type=click.IntRange(1, 5), default=Options.samples, help="Samples for each median.")
@click.option(
    "--workload", "workloads", type=Several(WORKLOADS), default="", help="Only these, where there is a choice."
)
@click.option("--tools", type=Several(TOOLS), default="", help="For peers and loop.")
@click.option("--reuse", is_flag=True, help="Print the last results instead of measuring.")
@click.option("--write", is_flag=True, help="Put the tables and charts into the docs and the README.")
def main(parts: tuple[str, ...], reuse: bool, write: bool, **choices: Any) -> None:
    """Measures casckpt against its targets and its peers. Options take several values with commas."""
    parts, options = parts or PARTS_OF_THE_PAGE, Options(**choices)
    if write and options != Options():
        raise click.UsageError("--write takes only the results of a full run; leave out the options that narrow it.")
    if reuse and (missing := [part for part in parts if not _results_path(part, options).exists()]):
        raise click.UsageError(f"There are no results yet for {', '.join(missing)}; run without --reuse.")
    failed = []
    for part in parts:
        try:
            _run(part, options, reuse, write)
        except Exception:  # The other parts are still worth their minutes.
            traceback.print_exc()
            failed.append(part)
    if failed:
        raise click.ClickException(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(prog_name="python -m bench")
