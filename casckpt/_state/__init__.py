"""Turns live objects into the tree of `_format.contents`, and back. Only this layer knows torch and JAX.

- `save/` walks a state into a tree, and copies its tensors into a snapshot.
- `restore/` makes new objects from a tree (`build`), or fills a template from it (`plan_restore`).
- `frameworks/` has one adapter for each library, in the terms of `adapter.py`.
"""

from casckpt._state.containers import PerRank
from casckpt._state.restore.build import build
from casckpt._state.restore.plan import RestorePlan, plan_restore
from casckpt._state.save.capture import Capture, capture
from casckpt._state.save.config import plain_config
from casckpt._state.save.stage import Stager
from casckpt._state.tracker import StateTracker

__all__ = [
    "Capture",
    "PerRank",
    "RestorePlan",
    "Stager",
    "StateTracker",
    "build",
    "capture",
    "plain_config",
    "plan_restore",
]
