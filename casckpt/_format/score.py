"""A score: metrics that were measured on a step after it was saved.

It is an object of its own, and no new manifest. So writing one can neither bring back a step that has just been
removed, nor make a run diverge. It lies beside the manifests, so that listing those finds it too.
"""

import re
from typing import NamedTuple

from casckpt._format.frame import Frame, require, typed
from casckpt._format.names import CHECKPOINT, WRITER, step_folder, unescaped_run
from casckpt._format.record import parse_metrics

SCORE = Frame("score", b"CASCKPTc", 16 << 20)

_NAME = re.compile(rf"{CHECKPOINT}-score-({WRITER})-({WRITER})\.(?:bin|claim)(?:\.tmp)?")


class ScoreName(NamedTuple):
    """The name of a score, or of a follower's claim that it is about to set one."""

    run: str
    sequence: int
    step: int
    author: str
    version: str
    """The same in every store that it is copied to. For each metric, the highest counts."""
    id: str
    """New for each put."""
    path: str = ""

    def with_path(self) -> "ScoreName":
        name = f"{self.sequence}-{self.step}-{self.author}-score-{self.version}-{self.id}.bin"
        return self._replace(path=step_folder(self.run, self.sequence) + name)

    @classmethod
    def parse(cls, path: str) -> "ScoreName | None":
        """Also takes a claim and a put that has not finished, so that these are deleted with their step."""
        match = _NAME.fullmatch(path)
        if not match or (run := unescaped_run(match[1])) is None:
            return None
        return cls(run, int(match[2]), int(match[3]), match[4], match[5], match[6], path)

    @property
    def claim_path(self) -> str:
        return self.with_path().path.removesuffix(".bin") + ".claim"

    @property
    def is_claim(self) -> bool:
        """Whether it is an empty object that only announces a score."""
        return self.path.endswith(".claim")

    @property
    def is_finished(self) -> bool:
        return self.path.endswith(".bin")


def seal_score(name: ScoreName, metrics: dict[str, float]) -> bytes:
    return SCORE.seal([name.id, metrics])


def parse_score(name: ScoreName, data: bytes) -> dict[str, float]:
    def parse(value: object) -> dict[str, float]:
        object_id, metrics = typed(value, list)
        require(object_id == name.id, "it belongs under another name")
        return parse_metrics(metrics)

    return SCORE.open(data, parse)
