"""Who touches a device, from which thread, and what stays off it. All of this runs without a GPU."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from casckpt import Run, Store
from tests.helpers.launching import assert_same, launch
from tests.helpers.recording_gpus import Gpus, lazy_cuda
from tests.helpers.versions import version_of


@pytest.fixture
def gpus(monkeypatch):
    return Gpus(monkeypatch)


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    large = torch.randn(701, 1001, generator=generator)
    return {"large": large, "transposed": large.t(), "small": large[0, :3].bfloat16(), "empty": large[:0]}


def on(gpus, index, tensors):
    return {key: gpus.put(tensor, index) for key, tensor in tensors.items()}


def assert_only_this_thread_used(gpus, devices):
    assert {call.thread for call in gpus.calls} == {threading.current_thread()}
    assert {call.device for call in gpus.calls} == devices
    assert not gpus.pinned and not gpus.queued


@pytest.mark.parametrize("precision", [None, {"large": "bf16"}, {"large": "fp16"}])
@pytest.mark.parametrize("background", [True, False])
def test_a_rank_on_gpu_1_never_touches_gpu_0_or_another_thread(tmp_path, gpus, background, precision):
    with Run(tmp_path / "gpu", background=background, threads=3, precision=precision) as run:
        run.resume(on(gpus, 1, values(0)))
        for step in (1, 2):
            run.save(step, on(gpus, 1, values(step)))
    with Run(tmp_path / "cpu", precision=precision) as run:
        run.save(2, values(2))
    assert_only_this_thread_used(gpus, {1})
    assert gpus.count("pin") == background
    assert_same(Store(tmp_path / "gpu").load(), Store(tmp_path / "cpu").load())


def stream_from_own_gpu(rank, folder):
    gpus = Gpus(pytest.MonkeyPatch())
    with Run(folder, background=False, threads=3) as run:
        run.save(1, on(gpus, rank, values(rank)))
        assert_only_this_thread_used(gpus, {rank})
        state = values(2)
        run.resume(state)
    assert_same(state, values(rank))


def test_nor_do_ranks_that_stream_their_parts_to_rank_0(tmp_path):
    launch(2, stream_from_own_gpu, tmp_path)


def test_a_save_waits_for_each_gpu_once_and_then_lets_training_go_on(tmp_path, gpus):
    state = {index: on(gpus, index, values(index)) for index in range(2)} | {"host": values(2)}
    with Run(tmp_path) as run:
        run.save(1, state)
        assert sorted(call.device for call in gpus.calls if call.name == "synchronize") == [0, 1]
        for tensors in state.values():
            tensors["large"].zero_()
        assert_same(run.load(), {0: values(0), 1: values(1), "host": values(2)})


def test_an_interrupted_save_leaves_no_copy_under_way(tmp_path, gpus):
    def interrupt():
        if gpus.queued:
            raise KeyboardInterrupt

    with Run(tmp_path) as run:
        gpus.before_copy = interrupt
        with pytest.raises(KeyboardInterrupt):
            run.save(1, on(gpus, 1, values(1)))
        assert not gpus.queued


def test_memory_is_pinned_by_save_and_by_nothing_before_it(tmp_path, gpus):
    with Run(tmp_path) as run:
        run.resume(on(gpus, 1, values(0)))
        run.wait()
        assert not gpus.calls
        run.save(1, on(gpus, 1, values(1)))
        run.save(2, on(gpus, 1, values(2)) | {"grown": gpus.put(torch.ones(1 << 20), 1)})
        assert (gpus.count("pin"), len(gpus.pinned)) == (2, 1)
    assert_only_this_thread_used(gpus, {1})


@pytest.mark.parametrize("end", ["dropped", "closed by another thread"])
def test_memory_that_is_given_up_elsewhere_is_unpinned_by_the_next_save(tmp_path, gpus, end, request):
    gc.freeze()  # So that the collection below need not scan all that is imported.
    request.addfinalizer(gc.unfreeze)
    run = Run(tmp_path / "first")
    run.save(1, on(gpus, 1, values(1)))
    run.wait()
    if end != "dropped":
        with ThreadPoolExecutor(1) as other:
            other.submit(run.close).result()
    del run
    gc.collect()
    with Run(tmp_path / "first") as run:
        run.resume(values(0))
        run.save(2, values(2))
    assert gpus.count("unpin") == 1
    assert_only_this_thread_used(gpus, {1})


def test_a_driver_that_refuses_to_pin_is_asked_once_and_its_error_is_cleared(tmp_path, gpus):
    gpus.refuses_to_pin = True
    with Run(tmp_path) as run:
        for step in (1, 2):
            run.save(step, on(gpus, 1, values(step)))
        assert_same(run.load(), values(2))
    assert (gpus.count("pin"), gpus.has_pending_error) == (1, False)
    assert_only_this_thread_used(gpus, {1})


def test_a_seed_set_before_cuda_starts_does_not_overwrite_the_restored_generators(tmp_path, monkeypatch):
    def draw(generators):
        torch.cuda.init()
        return [torch.rand(3, generator=generator).tolist() for generator in generators]

    with Run(tmp_path) as run:
        generators = lazy_cuda(monkeypatch)
        torch.manual_seed(0)
        draw(generators)
        run.save(1, {})
        expected = draw(generators)

        generators = lazy_cuda(monkeypatch)
        torch.manual_seed(0)
        run.resume({})
        assert draw(generators) == expected


def test_a_program_that_has_not_started_cuda_is_left_that_way(tmp_path, monkeypatch):
    lazy_cuda(monkeypatch)
    with Run(tmp_path) as run:
        run.save(1, {})
        run.resume({})
    assert not torch.cuda.is_initialized()


def resume_offloaded(rank, folder):
    from torch.distributed.fsdp import fully_shard

    def start():
        torch.manual_seed(0)
        mesh = dist.init_device_mesh("cpu", (2,))
        model = fully_shard(torch.nn.Linear(4, 5), mesh=mesh)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def moments(state):
        return [each["exp_avg"].to_local() for each in state["optimizer"].state.values()]

    trained = start()
    trained["model"](torch.randn(3, 4)).sum().backward()
    trained["optimizer"].step()
    fresh = start()
    with Run(folder) as run:
        run.save(1, trained)
        # What CPUOffloadPolicy makes: shards on the CPU, in a mesh of GPUs.
        mesh = fresh["model"].weight.device_mesh
        mesh._device_type = "cuda"
        assert mesh.device_type == "cuda"
        run.resume(fresh)
    assert_same(moments(fresh), moments(trained))
    assert all(moment.is_cpu for moment in moments(fresh))


@pytest.mark.skipif(version_of("torch") < (2, 6), reason="needs FSDP2")
def test_moments_that_fsdp_offloads_stay_on_the_cpu(tmp_path):
    launch(2, resume_offloaded, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(version_of("jax") < (0, 8), reason="needs jax.set_mesh")
def test_jax_under_a_mesh_and_without_a_cpu_backend(tmp_path):
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, "-m", "tests.state.jax_devices", tmp_path]
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[2])


def save_compiled_tensors(rank, folder):
    """torch's lazy backend stands in for XLA. Once started it stays, so this needs a process of its own."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    for background in (True, False):
        saved, fresh = ({key: tensor.to("lazy") for key, tensor in values(seed).items()} for seed in (1, 0))
        with Run(folder / str(background), background=background, threads=3) as run:
            run.save(1, saved)
            run.resume(fresh)
        assert_same({key: tensor.cpu() for key, tensor in fresh.items()}, values(1))


def test_tensors_that_leave_their_device_whole(tmp_path):
    launch(1, save_compiled_tensors, tmp_path, init=False)
