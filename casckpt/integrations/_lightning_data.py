"""Lightning's checkpoint dict as data: without the code and the objects that it may hold."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from casckpt._base.errors import UsageError
from casckpt._state import plain_config
from casckpt._state.adapter import Unsupported
from casckpt._state.frameworks.unsaved import require_whole

_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_CLASSES = ("hparams_type", "datamodule_hparams_type")


def as_data(checkpoint: dict[str, Any], saver: object) -> dict[str, Any]:
    """The first checkpoint that `saver` gives is refused if a module could not be built again from it."""
    data = checkpoint | {key: plain_config(checkpoint[key]) for key in _THEIR_CLASSES if key in checkpoint}
    if "lr_schedulers" in checkpoint:
        data["lr_schedulers"] = _without_functions(checkpoint["lr_schedulers"])
    objects: list[str] = []
    for key in checkpoint.keys() & _HYPER_PARAMETERS:
        data[key] = plain = _plain_values(checkpoint[key])
        objects += [name for name in checkpoint[key] if name not in plain]
    problem = (
        f"the hyper-parameters {objects!r} are not data, so the module could not be built again from a checkpoint. "
        f"Pass names or numbers instead, or call save_hyperparameters(ignore={objects!r}) and give them yourself"
    )
    try:
        require_whole(saver, problem if objects else None)
    except Unsupported as reason:
        raise UsageError(f"cannot save: {reason}") from None
    return data


def _without_functions(state: object) -> object:
    """A scheduler keeps its own value for any attribute that is missing from the state that it loads."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not _is_code(value)}
    return list(map(_without_functions, state)) if type(state) is list else state


def _is_code(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return callable(value) and not hasattr(value, "state_dict")


def _plain_values(hyper_parameters: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in hyper_parameters.items():
        with suppress(UsageError):
            plain[name] = plain_config(value)
    return plain
