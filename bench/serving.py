"""From a trainer's `save` to the new weights in vLLM, over a link of 1 Gbit/s. Run it with `make bench-vllm`.

The trainer and the engine are two processes on one test host, and MinIO is on another. weights-bf16 is saved at every
step. The other way writes a safetensors file, uploads it, downloads it, and has vLLM reload from it.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import boto3
import safetensors.torch
import torch

import casckpt
from bench.harness import Options, Results, blank, scratch, seconds
from bench.tables import Target, spread, table, targets_table
from bench.workloads import PRETRAINED, WEIGHTS_BF16
from tests import hosts
from tests.servers.buckets import BUCKET

STEPS, RATE, KEY = range(60, 67), 125_000_000, "plain/model.safetensors"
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


def _serve(url: str, config: Path) -> Results:
    os.environ |= ENVIRONMENT
    trainer, end = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=_train, args=(url, end))).start()
    import vllm

    from casckpt.integrations.vllm import update

    trainer.send((STEPS[0], False))
    trainer.recv()
    next(steps := casckpt.Store(url).follow())
    options = {"load_format": "casckpt", "model_loader_extra_config": {"store": url, "cache": "cache"}}
    llm = vllm.LLM(str(config), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **options)
    call, client = llm.collective_rpc, boto3.Session().client("s3")
    times: Results = {"casckpt": [], "safetensors": [], "pause": [], "copy": []}

    def timed_call(method: str, **arguments: Any) -> Any:
        start, answer = time.monotonic(), call(method, **arguments)
        if method == "casckpt_apply":
            times["pause"].append(time.monotonic() - start)
        return answer

    llm.collective_rpc = timed_call
    source = WEIGHTS_BF16.load(STEPS[0])
    target = blank(source)["model"]
    for step in STEPS[1:]:
        trainer.send((step, False))
        start = trainer.recv()
        update(llm, next(steps).ref)
        times["casckpt"].append(time.monotonic() - start)
        _require_served(llm, step)
        times["copy"].append(seconds(lambda: [target[name].copy_(value) for name, value in source["model"].items()]))
    for step in STEPS[:3]:
        trainer.send((step, True))
        start = trainer.recv()
        client.download_file(BUCKET, KEY, "in.safetensors")
        call("reload_weights", kwargs={"weights_iterator": safetensors.torch.load_file("in.safetensors").items()})
        times["safetensors"].append(time.monotonic() - start)
        os.unlink("in.safetensors")
        _require_served(llm, step)
    trainer.send(None)
    process.join()
    return times


def measure(options: Options) -> Results:
    from huggingface_hub import hf_hub_download

    if obstacle := hosts.obstacle() or (not find_spec("vllm") and "vLLM is not installed; run `make bench-vllm`"):
        raise RuntimeError(obstacle)
    config = Path(hf_hub_download(PRETRAINED, "config.json")).parent
    with scratch() as folder, hosts.Cluster(folder) as cluster:
        url = cluster.add_minio().new_url()
        return hosts.results([cluster.add(rate=RATE).start(_serve, url, config)], timeout=900)[0]


def report(results: Results) -> Iterator[str]:
    rows = {
        "From `save` to the engine: casckpt's push, `follow` and `update`": results["casckpt"],
        "The same by safetensors: write, upload, download and reload": results["safetensors"],
        "The engine's pause in `update`": results["pause"],
        "One copy of the weights in memory": results["copy"],
    }
    yield table("Seconds, at 1 Gbit/s", ["Measure", "Figure"], ([name, spread(each)] for name, each in rows.items()))
    ours, theirs, pause, copy = map(median, rows.values())
    targets = [
        Target("From `save` to the engine, over safetensors", ours / theirs, 0.25, "x"),
        Target("The pause, in copies of the model", pause / copy, 1.5, "x"),
    ]
    yield targets_table("Serving targets", targets)
