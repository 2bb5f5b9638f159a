"""Lightning's checkpoint dict as data: without the code and the objects that it may hold."""

from typing import Any

from casckpt._base.errors import UsageError
from casckpt._state import plain_config

_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_THEIR_CLASSES = ("hparams_type", "datamodule_hparams_type")


def as_data(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the checkpoint as data, and the names of the hyper-parameters that had to be left out of it."""
    data = dict(checkpoint)
    data.update({key: plain_config(checkpoint[key]) for key in _THEIR_CLASSES if key in checkpoint})
    if "lr_schedulers" in checkpoint:
        data["lr_schedulers"] = _without_functions(checkpoint["lr_schedulers"])
    left_out = []
    for key in checkpoint.keys() & _HYPER_PARAMETERS:
        data[key] = {}
        for name, value in checkpoint[key].items():
            try:
                data[key][name] = plain_config(value)
            except UsageError:
                left_out.append(name)
    return data, left_out


def refuse_storage_options(storage_options: object) -> None:
    if storage_options is not None:
        raise UsageError("CasckptIO takes no storage_options; name other places with its remotes=")


def _without_functions(state: object) -> object:
    """Returns a scheduler's state without its functions. It keeps its own where the state that it loads has none."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not _is_code(value)}
    return list(map(_without_functions, state)) if type(state) is list else state


def _is_code(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return callable(value) and not hasattr(value, "state_dict")
