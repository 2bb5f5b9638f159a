"""Live objects to and from the tree of `_format.contents`. Only this layer knows torch and JAX."""

from casckpt._state.containers import PerRank
from casckpt._state.guard import StateGuard
from casckpt._state.restore.build import build
from casckpt._state.restore.plan import RestorePlan, plan_restore
from casckpt._state.save.capture import Capture, capture, measure
from casckpt._state.save.config import plain_config
from casckpt._state.save.stage import Stager

__all__ = [
    "Capture",
    "PerRank",
    "RestorePlan",
    "Stager",
    "StateGuard",
    "build",
    "capture",
    "measure",
    "plain_config",
    "plan_restore",
]
