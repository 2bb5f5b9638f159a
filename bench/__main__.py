"""`python -m bench [PART...]`: Markdown tables on stdout, progress on stderr, JSON in the cache."""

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

from bench.harness import Options, Results, log
from bench.scale import PAIRS
from bench.tools import POLICIES, THREADS, TOOLS
from bench.workloads import CACHE, WORKLOADS

PARTS = (
    *("sizes", "chains", "peers", "loop", "memory", "scale", "remote", "follower", "files", "stall", "containers"),
    *("sweep", "average", "health", "hosts", "small_tensors", "history"),
)
# These take a long time, and their targets do not depend on the machine.
PARTS_ON_REQUEST = ("resumes", "ranks")
CHARTS = {"peers": "docs/performance.svg", "resumes": "docs/compact.svg"}
PACKAGES = (
    *("casckpt", "torch", "safetensors", "torch-checkpointing", "orbax-checkpoint", "moonclip", "zipnn"),
    *("fireworks-delta-compression", "zstandard", "boto3"),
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


def _run(part: str, options: Options, reuse: bool) -> Results:
    module = importlib.import_module(f"bench.{part}")
    path = _results_path(part, options)
    if not reuse:
        start = time.perf_counter()
        results = module.measure(options)
        elapsed = time.perf_counter() - start
        record = {"machine": _machine(), "options": asdict(options), "seconds": elapsed, "results": results}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1))
        log(f"{part}: took {elapsed:.0f} s, results in {path}")
    record = json.loads(path.read_text())
    caveat = " A quick run: the targets are meant for the full sizes." if record["options"]["quick"] else ""
    sections = [f"## {part}", f"{record['machine']}.{caveat}", *module.report(record["results"])]
    print(*sections, sep="\n\n", end="\n\n", flush=True)
    return record["results"]


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS + PARTS_ON_REQUEST))
@click.option("--quick", is_flag=True, help="Small sizes, to check that a part runs.")
@click.option("--samples", type=click.IntRange(1, 5), default=Options.samples, help="Samples for each median.")
@click.option("--workload", "workloads", type=Several(WORKLOADS), default="", help="For sizes, peers and resumes.")
@click.option("--tools", type=Several(TOOLS), default="", help="For peers and loop.")
@click.option("--keep", "policies", type=Several(POLICIES), default="", help="For peers and memory.")
@click.option("--pair", "pairs", type=Several(PAIRS), default="", help="For scale.")
@click.option("--reuse", is_flag=True, help="Print the last results instead of measuring.")
@click.option("--chart", is_flag=True, help="Draw the results of peers and resumes, in docs/.")
def main(parts: tuple[str, ...], reuse: bool, chart: bool, **choices: Any) -> None:
    """Measures casckpt against its targets and its peers. Options take several values with commas."""
    parts = parts or PARTS
    if chart and CHARTS.keys().isdisjoint(parts):
        raise click.UsageError("--chart draws the results of the parts `peers` and `resumes`; name one too.")
    options = Options(**choices)
    if reuse and (missing := [part for part in parts if not _results_path(part, options).exists()]):
        raise click.UsageError(f"There are no results yet for {', '.join(missing)}; run without --reuse.")
    failed = []
    for part in parts:
        try:
            results = _run(part, options, reuse)
            if chart and part in CHARTS:
                getattr(importlib.import_module("bench.chart"), f"draw_{part}")(results, Path(CHARTS[part]))
        except Exception:  # The other parts are still worth their minutes.
            traceback.print_exc()
            failed.append(part)
    if failed:
        raise click.ClickException(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(prog_name="python -m bench")
