"""Peak memory of `from_pretrained`, and what a model's config and tokenizer add to the stall of a save."""

import time
from collections.abc import Iterator
from statistics import median

import torch

import casckpt
from bench.harness import MemoryGauge, Options, Results, isolated, scratch
from bench.remote import pointed_at
from bench.tables import Target, number, table, targets_table
from tests.servers.buckets import S3Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _save(folder: str, url: str) -> Results:
    """Stores the model in fp32. Returns the CPU seconds of walking it, with and without what it carries."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from casckpt._state import capture

    def cost(state: object) -> float:
        start = time.process_time()
        capture(state, check=False)
        return time.process_time() - start

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    state = {"model": model, "tokenizer": AutoTokenizer.from_pretrained(MODEL)}
    with casckpt.Run(folder, remotes=[url], background=False) as run:
        run.save(1, state)
    cases = {"A plain module": torch.nn.ModuleList(model.children()), "With its config": model, "And tokenizer": state}
    return {name: median(cost(each) for _ in range(7)) for name, each in cases.items()}


def _peak(url: str, dtype: str) -> float:
    from transformers import LlamaForCausalLM  # noqa: F401 (its code is not the model's memory)

    from casckpt.integrations.transformers import from_pretrained

    store = casckpt.Store(url)
    store.ls()
    gauge = MemoryGauge()
    model = from_pretrained(store, dtype=dtype)
    return gauge.extra() / sum(parameter.nbytes for parameter in model.parameters())


def measure(options: Options) -> Results:
    with scratch() as folder, S3Server("minio") as server, pointed_at(server):
        urls, peaks = {"a folder": str(folder / "store"), "S3": server.new_url()}, {}
        costs = isolated(_save, *urls.values())
        for name, url in urls.items():
            peaks |= {f"From {name}, as {dtype}": isolated(_peak, url, dtype) for dtype in ("fp32", "bf16")}
    return {"costs": costs, "peaks": peaks}


def report(results: Results) -> Iterator[str]:
    targets = (Target(case, peak, 1.2, "x") for case, peak in results["peaks"].items())
    yield targets_table(f"Peak memory of from_pretrained over the model's: {MODEL}, saved in fp32", targets)
    rows = ([case, number(1000 * cost)] for case, cost in results["costs"].items())
    yield table("CPU to walk the state in a save, before the copy", ["State", "Milliseconds"], rows)
