"""The adapter for MMEngine's `MessageHub`, whose buffers appear as it runs and need their constructor."""

from typing import Any

from mmengine.logging import HistoryBuffer, MessageHub

from casckpt._state.adapter import Adapter, Stateful

_FIELDS = ("max_length", "_log_history", "_count_history")


def _stateful(hub: object) -> Stateful | None:
    if not isinstance(hub, MessageHub):
        return None

    def get() -> dict[str, Any]:
        state = hub.state_dict()
        scalars = {key: {name: getattr(each, name) for name in _FIELDS} for key, each in state["log_scalars"].items()}
        return {**state, "log_scalars": scalars}

    def put(state: dict[str, Any]) -> None:
        hub.load_state_dict(state | {"log_scalars": {key: _buffer(each) for key, each in state["log_scalars"].items()}})

    return Stateful("object", get, put)


def _buffer(fields: dict[str, Any]) -> HistoryBuffer:
    return HistoryBuffer(fields["_log_history"], fields["_count_history"], fields["max_length"])


ADAPTER = Adapter(stateful=_stateful)
