"""The plugin in each of vLLM's workers: its loader, and the calls by which `vllm.update` swaps the weights."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import envs
from vllm.distributed import get_world_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from casckpt._backends.urls import is_url
from casckpt._base.errors import CasckptError, UsageError, as_casckpt_error
from casckpt._files.export.model import Model
from casckpt._files.values import values
from casckpt._format.casting import may_overflow, narrow
from casckpt._format.names import short_hash
from casckpt._format.selection import Selection
from casckpt._state.memory import fits
from casckpt._store.history.checkpoints import Checkpoint
from casckpt._store.history.exporting import read_model
from casckpt._store.history.resolver import Ref, some
from casckpt._store.store import Store
from casckpt.integrations._weights import bytes_of, chunks_of, dtype_name, empty_like, filled

T = TypeVar("T")

_OPTIONS = ("store", "ref", "run", "only", "cache")
_NOT_OF_THE_NETWORK = ("_token_id", "dropout", "pdrop", "use_cache", "initializer_range", "transformers_version")
_NAMES_A_FUNCTION = ("rope_type", "hidden_act", "activation", "activation_function")


def register() -> None:
    """The entry point that vLLM calls in each of its processes."""
    register_model_loader("casckpt")(Loader)
    for name in ("fetch", "fetched", "apply"):
        setattr(WorkerBase, f"casckpt_{name}", _forwarding(name))


def _forwarding(name: str) -> Callable[..., tuple[str, object]]:
    def call(worker: Any, *arguments: object) -> tuple[str, object]:
        try:
            return "", getattr(worker.get_model().casckpt_steps, name)(worker, *arguments)
        except Exception as error:
            return type(known := as_casckpt_error(error)).__name__, str(known)

    return call


class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.casckpt_steps = steps = _Steps(self.load_config.model_loader_extra_config, model_config)
        steps.load_first(model)
        self._watch = self._after_loading.enter_context(_ParameterWatch(model))

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        """For vLLM's own `reload_weights`, as after a sleep that dropped them."""
        return model.casckpt_steps.served_weights()

    def load_model(self, *args: Any, **options: Any) -> Any:
        with ExitStack() as self._after_loading:
            model = super().load_model(*args, **options)
        model.casckpt_steps.loads_in_place = self._watch.saw_no_use()
        return model


class _ParameterWatch(TorchDispatchMode):
    """Sees whether vLLM changes the loaded weights, or derives anything from them, such as a packed copy."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model, self._is_used = model, False
        self._layout = self._layout_now()
        self._memory = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def _layout_now(self) -> list[object]:
        return [(id(each), each.data_ptr(), each.shape, each.stride(), each.dtype) for each in self._model.parameters()]

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for value in () if operator.is_view else tree_leaves((args, kwargs)):
            self._is_used |= torch.is_tensor(value) and value.untyped_storage().data_ptr() in self._memory
        return result

    def saw_no_use(self) -> bool:
        return not self._is_used and self._layout_now() == self._layout


class _Step(NamedTuple):
    number: int
    ref: str
    sequence: int

    @staticmethod
    def of(step: Checkpoint) -> "_Step":
        return _Step(step.step, f"{step.run}:{step.step}@{step.author}", step.sequence)


class _Steps:
    """One worker's store, the step that it serves, and the one that it has fetched."""

    def __init__(self, options: dict[str, Any], model_config: Any) -> None:
        if "store" not in options or not options.keys() <= set(_OPTIONS):
            raise UsageError(f"model_loader_extra_config needs a store, and may have {', '.join(_OPTIONS[1:])}")
        url, cache = os.fspath(options["store"]), options.get("cache")
        if cache is None and is_url(url):
            cache = os.path.join(envs.VLLM_CACHE_ROOT, "casckpt", short_hash(url))
        self._store, self._options, self._config = Store(url, cache=cache), options, model_config
        self._run = options.get("run")
        self._served: _Step
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._staging: dict[str, torch.Tensor] = {}
        """Kept from step to step, so that a delta is applied in place."""
        self._thread = ThreadPoolExecutor(1, "casckpt-fetch")
        self._fetching: Future[_Step]
        self.loads_in_place = False
        """Whether the engine computes with the weights as they were loaded, so that new ones need only be copied."""

    def _read(self, ref: Ref, use: Callable[[Checkpoint, Model], T]) -> T:
        store, only = self._store, self._options.get("only")
        return read_model(
            store._repo,
            store._cache,
            ref,
            self._run,
            only and Selection(only),
            lambda step, found, _: use(step, found),
            merges=True,
        )

    def load_first(self, module: Any) -> None:
        def load(step: Checkpoint, found: Model) -> set[str] | None:
            self._require_same_network(step, found)
            self._run = step.run  # The ref may have named it, and `latest` must not then mean another run's.
            self._served, self._shapes = _Step.of(step), {name: e.shape for name, e in found.tensors.items()}
            loaded: set[str] | None = module.load_weights(self._streamed(found))
            return loaded

        ref, world = self._options.get("ref", "latest"), get_world_group()
        if world.world_size > 1:  # A ref can move between the workers' looks.
            ref = world.broadcast_object(self._read(ref, lambda step, _: _Step.of(step).ref))
        loaded = self._read(ref, load)
        if loaded is not None and not self._config.quantization:
            _refuse("it lacks", [name for name, _ in module.named_parameters() if name not in loaded], self._served.ref)

    def served_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._read(self._served.ref, lambda _, found: self._streamed(found))

    def _streamed(self, found: Model) -> Iterator[tuple[str, torch.Tensor]]:
        entries = found.tensors
        for (name, entry), arrays in zip(entries.items(), values([*entries.values()], found.fetcher), strict=True):
            yield name, self._in_range(name, filled(empty_like(entry), name, arrays))

    def _in_range(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if may_overflow(dtype_name(tensor.dtype), dtype := dtype_name(self._config.dtype)):
            for chunk in chunks_of(tensor):
                narrow(name, chunk, dtype)
        return tensor

    def _require_same_network(self, step: Checkpoint, found: Model) -> None:
        """The engine has its config from `model=`, which has to agree with the step's, unless the user overrode it."""
        ours, overrides = dict(_settings(self._config.hf_config.to_dict())), self._config.hf_overrides
        overridden = {_usual_path(key)[0] for key in overrides} if isinstance(overrides, dict) else ()
        differing = [
            f"{'.'.join(path)} ({ours[path]}, not {value})"
            for path, value in _settings(found.read_json("config.json") or {})
            if ours.get(path, value) != value and not callable(overrides) and path[0] not in overridden
        ]
        _refuse("the engine's config has another", differing, _Step.of(step).ref)

    def fetch(self, worker: Any, ref: Ref) -> None:
        """Starts to fetch in a thread, since the engine serves nothing during a call."""
        self._fetching = self._thread.submit(self._read, ref, self._stage)

    def _stage(self, step: Checkpoint, found: Model) -> _Step:
        if (new_step := _Step.of(step)) == self._served:
            return new_step
        ref = new_step.ref
        self._require_same_network(step, found)
        shapes = {name: entry.shape for name, entry in found.tensors.items()}
        unlike = sorted({name for name, _ in shapes.items() ^ self._shapes.items()})
        _refuse("it differs from the served step in the name or shape of", unlike, ref)
        staged, entries = self._staging, found.tensors
        new = {n: e for n, e in entries.items() if n not in staged or dtype_name(staged[n].dtype) != e.tensor.dtype}
        if not fits(size := sum(entry.nbytes for entry in new.values())):
            raise UsageError(
                f"fetching {ref} needs {size:,} bytes, more than the free memory; restart the engine on it"
            )
        staged |= {name: empty_like(entry) for name, entry in new.items()}
        whole = {
            name: piece.blob
            for name, entry in entries.items()
            for piece in entry.tensor.pieces
            if not entry.view and (piece.shape, piece.blob.dtype) == (entry.shape, entry.tensor.dtype)
        }
        found.fetcher.fill([(blob, bytes_of(staged[name]).data) for name, blob in whole.items()])
        rest = [name for name in entries if name not in whole]
        for name, arrays in zip(rest, values([entries[name] for name in rest], found.fetcher), strict=True):
            filled(staged[name], name, arrays)
        for name, tensor in staged.items():
            self._in_range(name, tensor)
        return new_step

    def fetched(self, worker: Any, wait: bool) -> tuple[int, str, bool] | None:
        if not wait and not self._fetching.done():
            return None
        step = self._fetching.result()
        return step.number, step.ref, step != self._served

    def apply(self, worker: Any) -> None:
        step = self._fetching.result()
        try:
            self._swap(worker, self._staging)
        except BaseException as error:
            message = f"vLLM failed to take {step.ref}, and holds parts of two steps; restart it. The cause: {error!r}"
            worker.execute_model = partial(_raise, message)
            raise CasckptError(message) from error
        self._served = step

    def _swap(self, worker: Any, tensors: dict[str, torch.Tensor]) -> None:
        model = worker.get_model()
        if self.loads_in_place and not self._config.quantization and not worker.vllm_config.lora_config:
            with torch.no_grad():
                model.load_weights(tensors.items())
            worker.reset_encoder_cache()
            return
        worker.reload_weights(weights_iterator=iter(tensors.items()))
        # vLLM passes over a head that is tied to the embedding, and so would keep its old packed copy on a CPU.
        names = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        for head in model.modules():
            if isinstance(head, ParallelLMHead) and names[id(getattr(head, "weight", None))] > 1:
                head.quant_method.process_weights_after_loading(head)


def _settings(fields: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    """The fields of a config that decide what the network computes."""
    for key, value in fields.items():
        path = _usual_path(str(key), above)
        kinds = str if path[-1].endswith(_NAMES_A_FUNCTION) else (int, float)
        if isinstance(value, dict):
            yield from _settings(value, path)
        elif isinstance(value, kinds) and not path[-1].endswith(_NOT_OF_THE_NETWORK):
            yield path, value


def _usual_path(key: str, above: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Where Transformers 5 has a field that version 4 may have written."""
    if key == "rope_theta" and "rope_parameters" not in above:
        return *above, "rope_parameters", key
    return *above, "rope_parameters" if key == "rope_scaling" else key


def _refuse(problem: str, names: list[str], ref: str) -> None:
    if names:
        raise UsageError(
            f"cannot serve {ref}: {problem} {some(names)}; start vLLM with model= set to an export of that step"
        )


def _raise(message: str, *_: object, **__: object) -> None:
    raise CasckptError(message)
