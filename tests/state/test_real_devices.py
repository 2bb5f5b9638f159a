"""On whichever accelerators this machine has. With torch_xla installed, PJRT_DEVICE=CPU is enough for its tests."""

import importlib.util
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

from casckpt import Run, Store
from tests.helpers.launching import assert_same, launch

GPUS = torch.cuda.device_count()
PRESENT = {"cuda": GPUS, "mps": torch.backends.mps.is_available(), "xla": importlib.util.find_spec("torch_xla")}
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")


@pytest.fixture(params=PRESENT)
def device(request):
    if not PRESENT[request.param]:
        pytest.skip(f"needs a device of type {request.param}")
    if request.param == "xla":
        importlib.import_module("torch_xla")
    return torch.device(request.param, 0)


def start(device, seed, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 1)).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), **options)}


def train(state, device, steps=2):
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=device)).square().mean().backward()
        optimizer.step()
        if device.type == "xla":
            sys.modules["torch_xla"].sync()
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("background", [True, False])
def test_training_resumes_exactly(tmp_path, device, background):
    state = start(device, 0)
    train(state, device)
    with Run(tmp_path, background=background) as run:
        run.save(2, state)
        expected = [weight.cpu() for weight in train(state, device)]
        state = start(device, 1)
        run.resume(state)
    assert {each["exp_avg"].device for each in state["optimizer"].state.values()} == {device}
    assert_same([weight.cpu() for weight in train(state, device)], expected)


@pytest.mark.parametrize("background", [True, False])
def test_a_save_holds_what_was_queued_before_it_and_nothing_after(tmp_path, device, background):
    expected = torch.arange(3001 * 3001, dtype=torch.int32).view(3001, 3001)
    tensor = expected.to(device)
    with Run(tmp_path, background=background) as run:
        for _ in range(50):
            tensor += 1
        run.save(1, {"whole": tensor, "transposed": tensor.t(), "strided": tensor[::7, 1::2]})
        tensor.zero_()
    expected += 50
    assert_same(Store(tmp_path).load(), {"whole": expected, "transposed": expected.t(), "strided": expected[::7, 1::2]})


@pytest.mark.parametrize("device", ["xla"], indirect=True)
def test_xla_compiles_no_program_for_each_tensor_or_chunk(tmp_path, device):
    from torch_xla.debug import metrics

    pending = [torch.ones(1000 * size, 1000, device=device) * 2 for size in (1, 2, 3, 4)]
    metrics.clear_all()
    with Run(tmp_path, background=False) as run:
        run.save(1, pending)
    assert metrics.metric_data("CompileTime")[0] == 1


@needs_a_gpu
def test_a_save_on_a_side_stream_waits_for_that_stream(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()), Run(tmp_path) as run:
        tensor = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(10**9)
        run.save(1, {"tensor": tensor.add_(1)})
    assert Store(tmp_path).load()["tensor"].eq(1).all()


@needs_a_gpu
def test_graphs_are_captured_while_casckpt_works_in_the_background(tmp_path):
    state = {"tensor": torch.zeros(1 << 28, device="cuda")}

    def capture_and_replay():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            state["tensor"].add_(1)
            run.wait()  # So all of the background work falls within the capture.
        graph.replay()

    with Run(tmp_path) as run:
        run.resume(state)
        capture_and_replay()
        run.save(1, state)
        capture_and_replay()
        assert run.load()["tensor"].eq(1).all() and state["tensor"].eq(2).all()


def draw_after_seeding(rank, folder):
    torch.manual_seed(0)
    with Run(folder) as run:
        state = {"next": None}
        if run.resume(state):
            assert torch.rand(3, device="cuda").tolist() == state["next"]
            return
        torch.rand(3, device="cuda")
        with torch.random.fork_rng():
            state["next"] = torch.rand(3, device="cuda").tolist()
        run.save(1, state)


@needs_a_gpu
def test_seed_then_resume_then_the_first_cuda_call(tmp_path):
    for _ in range(2):
        launch(1, draw_after_seeding, tmp_path, init=False)


def train_on_gpu_1(rank, folder):
    device = torch.device("cuda", 1)
    torch.cuda.set_device(device)
    for background in (True, False):
        state = start(device, 0, fused=True)
        with Run(folder, background=background) as run:
            step = run.resume(state)
            train(state, device)
            run.save(step + 2, state)
    assert not torch._C._cuda_hasPrimaryContext(0)


@needs_two_gpus
def test_no_context_is_opened_on_gpu_0(tmp_path):
    launch(1, train_on_gpu_1, tmp_path, init=False)


def resume_offloaded(rank, folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    torch.distributed.init_process_group("cuda:nccl,cpu:gloo")

    def offloaded(seed):
        model = fully_shard(start(device, seed)["model"], offload_policy=CPUOffloadPolicy())
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    state = offloaded(0)
    train(state, device)
    with Run(folder) as run:
        run.save(2, state)
        expected = [weight.to_local().clone() for weight in train(state, device)]
        state = offloaded(1)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run.resume(state)
        assert torch.cuda.max_memory_allocated() <= before
    assert_same([weight.to_local() for weight in train(state, device)], expected)


@needs_a_gpu
def test_fsdp_with_cpu_offload_resumes_without_gpu_memory(tmp_path):
    launch(min(GPUS, 2), resume_offloaded, tmp_path, init=False)


@pytest.mark.skipif(
    not metadata.entry_points(group="jax_plugins") and not importlib.util.find_spec("libtpu"),
    reason="needs JAX with a GPU or TPU",
)
def test_jax_under_a_mesh(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    script = "import sys; from tests.state.jax_devices import under_a_mesh; under_a_mesh(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment, cwd=Path(__file__).parents[2])
