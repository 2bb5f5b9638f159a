"""Saves and restores the global random number generators. Their states are arrays, so an idle one is stored once."""

import contextlib
import random
import sys
from typing import Any

import numpy as np

_LAZY_BACKENDS = ("cuda", "xpu")
# A device with less than this share of the fullest one's memory holds only a stray tensor, as GPU 0 often does.
_STRAY_SHARE = 0.1


def global_states() -> dict[str, Any]:
    """Returns the state of each global generator that is in use."""
    version, words, gauss = random.getstate()
    states: dict[str, Any] = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
        states |= _device_states(torch)
    # Keras makes its generator at the first draw that names no seed.
    keras = sys.modules.get("keras.src.backend.common.global_state")
    if keras and (generator := keras.get_global_attribute("global_seed_generator")):
        states["keras"] = generator.state.numpy()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Restores the global generators. Those that `states` lacks stay as they are."""
    # First, since making it draws from Python's.
    if "keras" in states and (keras := sys.modules.get("keras.src.random.seed_generator")):
        keras.global_seed_generator().state.assign(states["keras"])
    if "python" in states:
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if torch := sys.modules.get("torch"):
        if "torch" in states:
            torch.set_rng_state(torch.from_numpy(states["torch"]))
        _set_device_states(torch, states)


def _device_states(torch: Any) -> dict[str, Any]:
    """Returns the states of the running backends. Starting one takes seconds, and forbids it to forks."""
    states: dict[str, Any] = {}
    for name in _LAZY_BACKENDS:
        if (backend := getattr(torch, name, None)) and backend.is_initialized():
            states[name] = [state.numpy() for state in backend.get_rng_state_all()]
            # Where all are alike it does not matter, and ranks that agree on all else still do.
            if len({state.tobytes() for state in states[name]}) > 1:
                states[f"{name}_in_use"] = _in_use(backend)
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        states["mps"] = torch.mps.get_rng_state().numpy()
    if (xla := sys.modules.get("torch_xla")) and xla._XLAC._xla_runtime_is_initialized():
        # The seed is the whole state only between steps. Ending the step also computes every pending tensor in one
        # program, where fetching them would compile a program for each.
        xla.sync()
        states["xla"] = xla.core.xla_model.get_rng_state()
    return states


def _in_use(backend: Any) -> list[int]:
    """Returns the devices that this process trains on. Memory tells, as a script need not call `set_device`."""
    devices = range(backend.device_count()) if hasattr(backend, "memory_allocated") else ()  # Not an older torch's XPU.
    held = [backend.memory_allocated(device) for device in devices]
    if not any(held):
        return [backend.current_device()]
    return [device for device, size in enumerate(held) if size >= max(held) * _STRAY_SHARE]


def _set_device_states(torch: Any, states: dict[str, Any]) -> None:
    """Restores the generators of the accelerators that this process has."""
    for name in _LAZY_BACKENDS:
        if name in states and (backend := getattr(torch, name, None)) and backend.is_available():
            # Until a backend starts, torch queues its calls, and replays an earlier `manual_seed` after all others.
            with contextlib.suppress(RuntimeError):  # It cannot start in the fork of a process that used it.
                backend.init()
            by_device = dict(zip(range(backend.device_count()), states[name], strict=False))
            # The same rank may have another GPU of its node this time.
            before = states.get(f"{name}_in_use")
            if before and backend.is_initialized() and len(now := _in_use(backend)) == len(before):
                by_device |= {device: states[name][earlier] for device, earlier in zip(now, before, strict=True)}
            for device, state in by_device.items():
                backend.set_rng_state(torch.from_numpy(state), device)
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(torch.from_numpy(states["mps"]))
    if "xla" in states and (xla := sys.modules.get("torch_xla")):
        # Restoring has left copies pending, and the end of that step would move the seed.
        xla.sync()
        xla.core.xla_model.set_rng_state(states["xla"])
