"""Claims: a follower's word that it is evaluating a step, so that rotation waits for the score.

A claim is an empty object that is named like a score. So it is listed with the manifests, and deleted with its step.
"""

from operator import attrgetter

from casckpt._format.names import new_writer_id, time_of
from casckpt._format.score import ScoreName
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.watch import tell_watchers

EXPIRY = 6 * 3600.0
"""Seconds after which a claim counts no longer, as its follower may have died."""
_MOST_CLAIMS = 8
"""Of one run, the newest. A follower that keeps crashing leaves one behind each time."""


def put_claim(repo: Repository, run: str, sequence: int, step: int, author: str) -> str:
    """Returns its path."""
    version = new_writer_id(repo.clock())
    path = ScoreName(run, sequence, step, author, version, version).claim_path
    repo.put_empty(path)
    tell_watchers(repo)
    return path


def claimed_steps(repo: Repository, run: str) -> set[tuple[int, str]]:
    """The sequence number and author of each save that has a claim, as of the last listing."""
    now = repo.clock()
    claims = [name for name in repo.scores.values() if name.is_claim and name.run == run]
    recent = sorted((name for name in claims if abs(now - time_of(name.version)) < EXPIRY), key=attrgetter("version"))
    return {(name.sequence, name.author) for name in recent[-_MOST_CLAIMS:]}
