"""A real vLLM that serves steps from a store. `make test-vllm` installs it, and runs this with no network."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

if not find_spec("vllm") or [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("needs vLLM, and a network of only loopback: make test-vllm", allow_module_level=True)

os.environ |= {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}

import torch
import vllm

from casckpt import CasckptError, DamagedError, NotFoundError, Run, Store
from casckpt.integrations.vllm import update
from tests.helpers.models import llama, tokenizer
from tests.servers.loopback import free_port

pytestmark = pytest.mark.timeout(900)

PROMPT = [3 + number % 59 for number in range(300)]
"""Longer than a block of the prefix cache."""
NEW_TOKENS = 12
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "initializer_range": 0.3}
ENGINE = {"dtype": "float32", "max_model_len": 512, "skip_tokenizer_init": True, "enforce_eager": True}


def greedy(model, count=NEW_TOKENS):
    tokens = torch.tensor([PROMPT])
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A store whose steps 1 and 2 are sound, and a folder that has only their config."""
    folder = tmp_path_factory.mktemp("vllm")
    other_shape, other_config = llama(3, **SIZES | {"intermediate_size": 64}), llama(4, **SIZES, rms_norm_eps=0.1)
    with Run(folder / "store") as run:
        for step in (1, 2):
            run.save(step, {"model": llama(step, **SIZES)})
    with Run(folder / "store", "unfit") as run:
        run.save(1, {"model": other_shape.state_dict()})
        run.save(2, {"model": other_config})
        run.save(3, {"model": llama(4, **SIZES, rope_parameters={"rope_type": "linear", "factor": 4.0})})
        run.save(4, {"model": llama(4, **SIZES, hidden_act="gelu")})
    sound = set((folder / "store").glob("packs/*/*"))
    with Run(folder / "store", "damaged") as run:
        run.save(1, {"model": llama(5, **SIZES)})
    for pack in set((folder / "store").glob("packs/*/*")) - sound:
        data = pack.read_bytes()
        pack.write_bytes(data[: len(data) // 2] + bytes(100) + data[len(data) // 2 + 100 :])
    (folder / "config").mkdir()
    Store(folder / "store").export(1, folder / "export")
    shutil.copy(folder / "export/config.json", folder / "config")
    return folder


@pytest.fixture(scope="module")
def expected():
    tokens = {step: greedy(llama(step, **SIZES)) for step in (1, 2)}
    assert tokens[1] != tokens[2]
    return tokens


@pytest.fixture(scope="module")
def llm(place):
    options = {"store": str(place / "store"), "ref": 1, "cache": str(place / "cache")}
    return vllm.LLM(str(place / "config"), load_format="casckpt", model_loader_extra_config=options, **ENGINE)


def generate(llm):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    return list(output.outputs[0].token_ids), output.num_cached_tokens


def test_its_tokens_are_those_of_transformers_before_and_after_a_swap(llm, expected):
    assert generate(llm) == (expected[1], 0)
    assert generate(llm)[1] > 0
    for ref, step in [("latest", 2), (1, 1), (2, 2)]:
        assert update(llm, ref) == step
        assert generate(llm) == (expected[step], 0)
    assert update(llm) == 2 and generate(llm)[1] > 0
    llm.collective_rpc("reload_weights")
    assert llm.reset_prefix_cache() and generate(llm) == (expected[2], 0)


@pytest.mark.parametrize(
    ("ref", "error", "said"),
    [
        (9, NotFoundError, "no step 9"),
        ("damaged:1", DamagedError, "fails its hash"),
        ("unfit:1", ValueError, "name or shape of .*layers.0.mlp"),
        ("unfit:2", ValueError, "rms_norm_eps"),
        ("unfit:3", ValueError, "rope_type"),
        ("unfit:4", ValueError, "hidden_act"),
    ],
)
def test_after_a_failed_fetch_it_serves_the_old_step(llm, expected, ref, error, said):
    update(llm, 1)
    with pytest.raises(error, match=said):
        update(llm, ref)
    assert generate(llm)[0] == expected[1]
    assert update(llm, 2) == 2 and generate(llm)[0] == expected[2]


def test_no_request_gets_tokens_of_two_steps(llm):
    llm.enqueue({"prompt_token_ids": PROMPT}, vllm.SamplingParams(max_tokens=2, detokenize=False))
    with pytest.raises(ValueError, match="wait for them"):
        update(llm, 1)
    llm.wait_for_completion()


def test_an_engine_that_fails_in_the_swap_serves_nothing(llm, monkeypatch):
    def fail(weights):
        raise MemoryError

    update(llm, 1)
    llm.apply_model(lambda model: monkeypatch.setattr(model, "load_weights", fail))
    with pytest.raises(CasckptError, match="restart it"):
        update(llm, 2)
    with pytest.raises(CasckptError, match="restart it"):
        generate(llm)


def step_behind(tokens):
    """The step whose greedy tokens they are, as far as the rounding of bfloat16 lets that be told."""
    for step in (1, 2):
        logits = llama(step, **SIZES)(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
        if (logits.max(-1).values - logits[range(NEW_TOKENS), tokens]).max() < 1:
            return step
    raise AssertionError(f"{tokens} are those of no step")


def test_a_server_is_moved_under_load(place):
    """In bfloat16, which a CPU without instructions for it leaves unpacked, so that new weights are only copied."""
    port, options = free_port(), {"store": str(place / "store"), "ref": 1}

    def post(path, body=None, key="secret"):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/{path}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            return error.code

    def complete():
        body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        return post("completions", body | {"return_token_ids": True})["choices"][0]["token_ids"]

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    tokenizer(64).save_pretrained(place / "config")
    # What `vllm serve` runs. That command does not start under the name of this build.
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", place / "config"]
    command += ["--api-key", "secret"]
    command += ["--load-format", "casckpt", "--model-loader-extra-config", json.dumps(options), "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "bfloat16", "--max-model-len", "512"]
    environment = os.environ | {"VLLM_PLUGINS": "casckpt", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=environment) as server, ThreadPoolExecutor(3) as clients:
        try:
            while not is_up():
                time.sleep(0.2)
            assert step_behind(first := complete()) == 1
            assert post("casckpt/update", key="wrong") == 401
            assert post("casckpt/update?ref=9") == 404 and post("casckpt/update?ref=damaged:1") == 400
            assert step_behind(complete()) == 1
            for step in (2, 1):
                answers = [clients.submit(complete) for _ in range(12)]
                assert post(f"casckpt/update?ref={step}") == {"step": step}
                assert step_behind(complete()) == step
                assert all(step_behind(answer.result()) for answer in answers)
            assert post("casckpt/update?ref=2") and post("casckpt/update?ref=1") and complete() == first
        finally:
            server.terminate()
