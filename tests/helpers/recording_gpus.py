"""Two pretended GPUs on the CPU, which record who asked what of them.

They follow CUDA where it matters here: each thread has a current device that starts as 0, a call that names no
device goes to that one, and a non-blocking copy to the host lands only when its device is synchronised.
"""

import contextlib
import threading
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import torch

_MOVES_VALUES = {"copy_", "cpu", "to", "clone", "contiguous", "numpy", "new_ones"}


class Call(NamedTuple):
    name: str
    device: int
    thread: threading.Thread


class Gpus:
    def __init__(self, monkeypatch):
        self.calls, self.pinned, self.queued = [], {}, defaultdict(list)
        self.refuses_to_pin = self.has_pending_error = False
        self.before_copy = lambda: None
        self._thread = threading.local()
        self._kinds = [self._tensor_class(index) for index in range(2)]
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
        monkeypatch.setattr(torch.cuda, "device", self._selected)
        monkeypatch.setattr(torch.cuda, "current_stream", self._stream)

    def put(self, tensor, index):
        return tensor.clone().as_subclass(self._kinds[index])

    def count(self, name):
        return sum(call.name == name for call in self.calls)

    def _record(self, name, index=None):
        index = getattr(self._thread, "device", 0) if index is None else index
        self.calls.append(Call(name, index, threading.current_thread()))
        return index

    @contextlib.contextmanager
    def _selected(self, device):
        before, self._thread.device = getattr(self._thread, "device", 0), device.index
        try:
            yield
        finally:
            self._thread.device = before

    def _stream(self, device=None):
        index = self._record("current_stream", device and device.index)

        def synchronize():
            self._record("synchronize", index)
            for target, source in self.queued.pop(index, []):
                target.copy_(source)

        return SimpleNamespace(synchronize=synchronize)

    def _register(self, address, size, flags):
        self._record("pin")
        if self.refuses_to_pin:
            self.has_pending_error = True
            return 2
        self.pinned[address] = size
        return 0

    def _unregister(self, address):
        self._record("unpin")
        del self.pinned[address]
        return 0

    def _tensor_class(self, index):
        gpus = self

        class OnGpu(torch.Tensor):
            device, is_cuda, is_cpu = torch.device("cuda", index), True, False

            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                name, kwargs = function.__name__, kwargs or {}
                if name in _MOVES_VALUES:
                    gpus._record(name, index)
                if name == "new_ones" and gpus.has_pending_error:
                    gpus.has_pending_error = False
                    raise RuntimeError("CUDA error: out of memory")
                if name == "copy_" and not isinstance(args[0], cls):
                    gpus.before_copy()
                    if kwargs.get("non_blocking"):
                        gpus.queued[index].append((args[0], args[1].as_subclass(torch.Tensor)))
                        return args[0]
                return super().__torch_function__(function, types, args, kwargs)

        return OnGpu


def lazy_cuda(monkeypatch, allocated=(0, 0), current=0):
    """Lets torch's own lazy start of CUDA run, as in a new process. Returns the generators of its two devices.

    `allocated` has the bytes that the process holds on each.
    """
    generators = (torch.Generator(), torch.Generator())
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 2, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_init", lambda: None, raising=False)
    fresh = {"_initialized": False, "_queued_calls": [], "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)()}
    present = {"_cudart": object(), "default_generators": generators, "is_available": lambda: True}
    present |= {"memory_allocated": lambda device: allocated[device], "current_device": lambda: current}
    for name, value in (fresh | present).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "device_count", lambda: 2)
    return generators
