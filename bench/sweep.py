"""Whether the optimizers, modules and schedulers of other people's catalogues resume bit for bit."""

from collections.abc import Iterator
from dataclasses import asdict

from bench.catalogues import CATALOGUES, Outcome, outcomes
from bench.harness import Options, Results, isolated, log
from bench.tables import Target, table, targets_table

_QUICK_STRIDE = 10


def _sweep(catalogue: str, stride: int) -> list[dict[str, str]]:
    log(f"sweep: {catalogue}")
    found = []
    for outcome in outcomes(catalogue, stride):
        found.append(asdict(outcome))
        if outcome.is_failure:
            log(f"sweep: {outcome.name}: {outcome.casckpt}")
    return found


def measure(options: Options) -> Results:
    return {name: isolated(_sweep, name, _QUICK_STRIDE if options.quick else 1) for name in CATALOGUES}


def report(results: Results) -> Iterator[str]:
    rows, failures = [], []
    for catalogue, records in results.items():
        trained = [Outcome(**record) for record in records if not record["unbroken"]]
        failed = [[catalogue, each.name, each.casckpt] for each in trained if each.is_failure]
        exact = sum(not each.own_files for each in trained), sum(not each.casckpt for each in trained)
        rows.append([catalogue, len(records), len(trained), *exact, len(failed)])
        failures += failed
    header = ["Catalogue", "Cases", "That train", "Exact with own files", "Exact with casckpt", "With own files only"]
    yield table("Resumed twice, against an unbroken run", header, rows)
    if failures:
        yield table("Exact with own files only", ["Catalogue", "Case", "With casckpt"], failures)
    yield targets_table("The sweep", [Target("Cases that are exact with own files only", len(failures), 0)])
