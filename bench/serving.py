"""From a trainer's `save` to the new weights in vLLM, over a link of 1 Gbit/s. Run it with `make bench-vllm`.

The trainer and the engine are two processes on one test host, and MinIO is on another. weights-bf16 is saved at every
step. The other way writes a safetensors file, uploads it, downloads it, and has vLLM reload from it.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import boto3
import safetensors.torch
import torch

import casckpt
from bench.harness import Options, Results, scratch
from bench.pretrained import MODEL as LLAMA
from bench.tables import Target, spread, table, targets_table
from bench.workloads import PRETRAINED, WEIGHTS_BF16
from tests.helpers import hosts
from tests.servers.buckets import BUCKET

STEPS, RATE, KEY = range(60, 66), 125_000_000, "plain/model.safetensors"
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}


def _train(url: str, server: Connection) -> None:
    """Saves a step, or uploads its file, when it is told to. It answers with the time at which it began."""
    state, client = WEIGHTS_BF16.load(STEPS[0]), boto3.Session().client("s3")
    with casckpt.Run("trainer", keep=casckpt.Keep(last=2), remotes=[url]) as run:
        for step, as_file in iter(server.recv, None):
            run.wait()
            WEIGHTS_BF16.advance(state, step)
            start = time.monotonic()
            if as_file:
                safetensors.torch.save_file(state["model"], "out.safetensors")
                client.upload_file("out.safetensors", BUCKET, KEY)
                os.unlink("out.safetensors")
            else:
                run.save(step, state)
            server.send(start)


def _require_served(llm: Any, step: int) -> None:
    name, weights = "transformer.wte.weight", WEIGHTS_BF16.load(step)["model"]
    (served,) = llm.apply_model(lambda model: model.get_parameter(name)[: len(weights[name])].clone())
    if not torch.equal(served, weights[name]):
        raise ValueError(f"the engine does not have step {step}")


def _engine(config: Path, **store: str) -> Any:
    import vllm

    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 256}
    return vllm.LLM(str(config), load_format="casckpt", model_loader_extra_config=store, **options)


def _serve(url: str, config: Path) -> Results:
    os.environ |= ENVIRONMENT
    trainer, end = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=_train, args=(url, end))).start()
    from casckpt.integrations.vllm import update

    trainer.send((STEPS[0], False))
    trainer.recv()
    next(steps := casckpt.Store(url).follow())
    llm = _engine(config, store=url, cache="cache")
    client = boto3.Session().client("s3")
    times: Results = {"casckpt": [], "safetensors": []}
    for step in STEPS[1:]:
        trainer.send((step, False))
        start = trainer.recv()
        update(llm, next(steps).ref)
        times["casckpt"].append(time.monotonic() - start)
        _require_served(llm, step)
    for step in STEPS[:3]:
        trainer.send((step, True))
        start = trainer.recv()
        client.download_file(BUCKET, KEY, "in.safetensors")
        tensors = safetensors.torch.load_file("in.safetensors")
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors.items()})
        times["safetensors"].append(time.monotonic() - start)
        os.unlink("in.safetensors")
        _require_served(llm, step)
    trainer.send(None)
    process.join()
    return times | {PRETRAINED: _pause_in_copies(llm, STEPS[-2:], WEIGHTS_BF16.load(STEPS[0])["model"])}


def _pause_in_copies(llm: Any, steps: Sequence[int], weights: dict[str, torch.Tensor]) -> list[float]:
    """Moves between two steps. It compares the CPU time of each swap with that of a copy into memory that is in use."""
    from casckpt.integrations.vllm import update

    call, targets, ratios = llm.collective_rpc, {name: value.clone() for name, value in weights.items()}, []

    def timed_call(method: str, **arguments: Any) -> Any:
        start, answer, end = time.process_time(), call(method, **arguments), time.process_time()
        if method == "casckpt_apply":
            for name, value in weights.items():
                targets[name].copy_(value)
            ratios.append((end - start) / (time.process_time() - end))
        return answer

    llm.collective_rpc = timed_call
    for step in [*steps] * 3:
        update(llm, step)
    return ratios


def _swap_llama(folder: Path) -> list[float]:
    """GPT-2's matrices are transposed as vLLM loads them, and those of Llama and most later models are not."""
    os.environ |= ENVIRONMENT
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    with casckpt.Run("llama") as run:
        run.save(1, {"model": {name: -value for name, value in weights.items()}})
        run.save(2, {"model": weights})
    return _pause_in_copies(_engine(folder, store="llama"), [1, 2], {k: v.clone() for k, v in weights.items()})


def measure(options: Options) -> Results:
    from huggingface_hub import hf_hub_download

    if obstacle := hosts.obstacle() or (not find_spec("vllm") and "vLLM is not installed; run `make bench-vllm`"):
        raise RuntimeError(obstacle)
    config = Path(hf_hub_download(PRETRAINED, "config.json")).parent
    hf_hub_download(LLAMA, "config.json")
    llama = Path(hf_hub_download(LLAMA, "model.safetensors")).parent
    with scratch() as folder, hosts.Cluster(folder) as cluster:
        url = cluster.add_minio().new_url()
        (times,) = hosts.results([cluster.add(rate=RATE).start(_serve, url, config)], timeout=900)
        return times | {LLAMA: hosts.results([cluster.add().start(_swap_llama, llama)], timeout=900)[0]}


def report(results: Results) -> Iterator[str]:
    rows = {
        "From `save` to the engine: casckpt's push, `follow` and `update`": results["casckpt"],
        "The same by safetensors: write, upload, download and reload": results["safetensors"],
    }
    yield table("Seconds, at 1 Gbit/s", ["Measure", "Figure"], ([name, spread(each)] for name, each in rows.items()))
    ours, theirs = map(median, rows.values())
    targets = [
        Target("From `save` to the engine, over safetensors", ours / theirs, 0.25, "x"),
        *(
            Target(f"The pause's CPU, in copies of {name}", median(results[name]), 1.5, "x")
            for name in (PRETRAINED, LLAMA)
        ),
    ]
    yield targets_table("Serving targets", targets)
