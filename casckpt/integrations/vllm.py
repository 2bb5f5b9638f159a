"""Serves a step with vLLM, and moves a live engine to another.

Installing casckpt registers `load_format="casckpt"`. `model_loader_extra_config` names the `store`, and may have
`ref`, `run`, `only` and `cache`.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any
from weakref import WeakKeyDictionary

from casckpt._base import errors
from casckpt._base.errors import CasckptError, NotFoundError, UnreachableError, UsageError
from casckpt._store.history.resolver import Ref

__all__ = ["update"]

_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_PAUSES = 20
_updating: "WeakKeyDictionary[Any, asyncio.Lock]" = WeakKeyDictionary()


def update(engine: Any, ref: Ref = "latest") -> int | Coroutine[Any, Any, int]:
    """Moves an `LLM` or an `AsyncLLM` to a step of its store, and returns the step's number. Await it for the latter.

    The step is fetched and checked while the old one is served. Then the requests in progress finish, and new ones
    wait while the weights are swapped and the prefix cache is emptied. If it raises, the old step is still served.
    """
    if not hasattr(engine, "llm_engine"):
        return _update_shielded(engine, ref)
    _require_one_engine(engine.llm_engine.vllm_config)
    if engine.llm_engine.has_unfinished_requests():
        raise UsageError("the engine has requests that would get tokens from both steps; wait for them first")
    engine.collective_rpc("casckpt_fetch", args=(ref,))
    while len(steps := _fetched(engine.collective_rpc("casckpt_fetched", args=(True,)))) > 1:
        engine.collective_rpc("casckpt_fetch", args=(max(steps)[1],))
    step, _, is_new = steps.pop()
    if is_new:
        # The engine is idle, so the cache can be emptied first, where a failure does no harm.
        has_connector = engine.llm_engine.vllm_config.kv_transfer_config is not None
        if not engine.reset_prefix_cache(reset_connector=has_connector):
            raise CasckptError("vLLM could not empty its prefix cache, so it still serves the old step; try again")
        engine.reset_mm_cache()
        _results(engine.collective_rpc("casckpt_apply"))
    return step


async def _update_shielded(engine: Any, ref: Ref) -> int:
    # A caller that gives up must not leave the engine paused.
    return await asyncio.shield(_update(engine, ref))


async def _update(engine: Any, ref: Ref) -> int:
    _require_one_engine(engine.vllm_config)
    async with _updating.setdefault(engine, asyncio.Lock()):
        await engine.collective_rpc("casckpt_fetch", args=(ref,))
        while len(steps := _fetched(await engine.collective_rpc("casckpt_fetched", args=(False,)))) != 1:
            if steps:
                await engine.collective_rpc("casckpt_fetch", args=(max(steps)[1],))
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        step, _, is_new = steps.pop()
        if is_new:
            if await engine.is_paused():
                raise UsageError("the engine is paused, and may hold requests that the old step began; resume it first")
            try:
                await _pause_between_requests(engine)
                _results(await engine.collective_rpc("casckpt_apply"))
            finally:
                await engine.resume_generation()
        return step


async def _pause_between_requests(engine: Any) -> None:
    """vLLM's pause leaves a preempted request in its queue, which would go on from its tokens with the new weights."""
    for _ in range(_MOST_PAUSES):
        await engine.pause_generation(mode="wait", clear_cache=True)
        if all(request.is_prefilling for request in engine.output_processor.request_states.values()):
            return
        await engine.resume_generation()
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    raise CasckptError("requests that the old step began have not ended, so it is still served; try under less load")


def _require_one_engine(config: Any) -> None:
    if config.load_config.load_format != "casckpt":
        raise UsageError("only an engine that was started with load_format='casckpt' can be updated")
    if config.parallel_config.data_parallel_size > 1:
        raise UsageError("data-parallel engines cannot be moved as one; start each on its own, and update each")


def _results(answers: list[Any]) -> list[Any]:
    """What the workers returned. They give an error as a value, since one that is raised there may end the engine."""
    for kind, value in answers:
        if kind:
            raise getattr(errors, kind, CasckptError)(value)
    return [value for _, value in answers]


def _fetched(answers: list[Any]) -> set[tuple[int, str, bool]]:
    """The steps that the workers have fetched, or none while one is still at it. A ref can move between their looks."""
    results = _results(answers)
    return set(map(tuple, results)) if all(results) else set()


class _Endpoint:
    """vLLM's endpoint plugin. Its path is below `/v1`, so that `--api-key` guards it."""

    name, required_tasks = "casckpt", None

    def attach_router(self, app: Any) -> None:
        from fastapi import HTTPException

        @app.post("/v1/casckpt/update")
        async def update_engine(ref: str = "latest") -> dict[str, int]:
            if ":" in ref:  # Whoever may ask for tokens may call this, and the store's other runs are not for them.
                raise HTTPException(400, "a request picks only among the steps of the run that the server started on")
            try:
                return {"step": await _update_shielded(app.state.engine_client, ref)}
            except CasckptError as error:
                codes = {NotFoundError: 404, UsageError: 400, UnreachableError: 503}
                code = next((code for kind, code in codes.items() if isinstance(error, kind)), 500)
                raise HTTPException(code, str(error)) from None

    async def init_state(self, *_: object) -> None:
        pass
