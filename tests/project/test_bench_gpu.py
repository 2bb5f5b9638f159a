"""`make gpu`, as far as it goes without a GPU."""

import pytest
import torch

from bench import gpu, harness


def test_without_a_gpu_it_stops_and_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu.main()


@pytest.mark.slow
def test_every_tool_is_measured_and_resumes_what_it_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "CACHE", tmp_path)
    stalls, resumes = gpu.report(gpu.measure(harness.Options(quick=True, samples=1)))
    assert all(tool in stalls for tool in ("casckpt", "torch.save", "async_save"))
    assert all(tool in resumes for tool in ("casckpt", "torch.load", "DCP load"))
