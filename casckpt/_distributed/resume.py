"""One resume by several ranks. Rank 0 chooses the step, and no rank changes its state until all have their bytes.

Each rank reads for itself: from its node's disk, and else from a remote. Only one that has neither asks rank 0.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from casckpt._base.errors import CasckptError
from casckpt._distributed.channel import Channel
from casckpt._distributed.connection import LostRankError
from casckpt._distributed.indexes import Indexes, indexes_of, parsed_packs, split_ids, take_indexes
from casckpt._distributed.nodes import Seat, first_ranks
from casckpt._distributed.relay import RelayedBackend, relaying
from casckpt._distributed.team import Restorer, Restorers, Views
from casckpt._format.body import parse_body
from casckpt._format.contents import INLINE_SIZE, Blob
from casckpt._format.names import ManifestName
from casckpt._format.record import parse_record
from casckpt._store.copy.sync import send_contents
from casckpt._store.history.checkpoints import Copy, History
from casckpt._store.history.parts import as_part, commit_in_parts, commit_part
from casckpt._store.repo.bases import Bases
from casckpt._store.repo.index import Findings
from casckpt._store.repo.reader import Reader
from casckpt._store.repo.repo import Repo
from casckpt._store.repo.writer import Writer, write

FEW_PACKS = 64
"""Up to here, each rank reads all of a step's indexes."""

_Place = tuple[str | None, str]
"""A remote's URL, or None for a rank's own store, and the path of a manifest there."""


class _Rank:
    """What each rank does for itself, rank 0 included."""

    def __init__(self, own: Restorer, local: Repo, run: str, seat: Seat) -> None:
        self._own, self.local, self._run, self._seat = own, local, run, seat
        self.copy: Copy
        self._knows_its_packs = False

    def plan(self) -> None:
        self._knows_its_packs = False
        self._own.plan(self.copy.repo.contents(self.copy.name))

    def read_indexes(self, paths: list[str]) -> Indexes:
        source = self.copy.repo
        source.assume_packs(parsed_packs(paths))
        source.read_indexes()
        return indexes_of(source, source.index.read)

    def needs(self) -> bytes | None:
        """The ids of its chunks. None if those are most of the step, whose indexes it then has to read anyway."""
        blobs, (source, name) = self._own.needed_blobs(), self.copy
        if sum(blob.size for blob in blobs) > source.record(name).plain_size / 2:
            return None
        return b"".join(chunk for blob in blobs for chunk in blob.ids)

    def use(self, indexes: Indexes) -> None:
        self.copy.repo.assume_packs([])
        take_indexes(self.copy.repo, indexes)
        self._knows_its_packs = True

    def pull(self, is_first_round: bool) -> bool:
        """Copies what this rank needs onto its node. Returns False if the disk would not take it.

        In the first round the node's ranks take turns by hash, so a chunk that all of them need is fetched once.
        """
        (source, name), seat = self.copy, self._seat
        blobs = self._own.needed_blobs()
        if is_first_round:
            blobs = [
                Blob(blob.name, blob.dtype, size, stored=chunk)
                for blob in (blobs if seat.neighbours > 1 else ())
                for chunk, _, size in blob.chunks()
                if size > INLINE_SIZE and int.from_bytes(chunk[:4], "little") % seat.neighbours == seat.number
            ]
        if source is self.local or isinstance(source.backend, RelayedBackend) or not blobs:
            return True
        part = as_part(blobs, {})

        def work(writer: Writer) -> None:
            self.local.read_indexes()
            reader = Reader(source, None if self._knows_its_packs else name)
            send_contents(reader, writer, part, Bases(keeps_everything=True), pulling=True)
            commit_part(writer, self._run, name.step, (name.sequence, name.author), part)

        try:
            write(self.local, work)
        except CasckptError:  # `fetch` reads the rest straight from the remote, and reports what is wrong there.
            return False
        return True

    def fetch(self) -> None:
        self._own.fetch(self.copy, None if self.copy.repo is self.local else self.local)


class _EveryRank(Restorers):
    """On rank 0. All ranks do each thing at the same time, as `state_dict` may be collective."""

    def __init__(self, calls: Channel, own: Restorer, rank: _Rank, seats: Sequence[Seat], relay: ExitStack) -> None:
        super().__init__(own)
        self._calls, self._rank, self._seats, self._relay = calls, rank, seats, relay
        self._uses_twins = False
        self._readers: list[int] = []
        """The other ranks that read the same copy as this one."""
        self.nodes = seats[0].nodes

    def fetch_newer_step(self, known: History) -> bool:
        after = max((checkpoint.sequence for checkpoint in known.checkpoints), default=0)
        answers = self._calls.ask_each("newest", dict.fromkeys(first_ranks(self._seats), (known.run, after)))
        found = [(name, data) for path, data in filter(None, answers) if (name := ManifestName.parse(path))]
        if found:
            name, data = max(found)
            record, contents = parse_record(name, data[: name.record_size]), parse_body(data[name.record_size :])
            commit_in_parts(self._rank.local, record, contents)
        return bool(found)

    def plan(self, copy: Copy, twins: Sequence[Copy]) -> None:
        self._locate(copy, twins)
        self._calls.ask("plan", meanwhile=self._rank.plan)

    def pull(self) -> bool:
        if self._rank.copy.repo is self._rank.local and not self._uses_twins:
            return True
        if self._rank.copy.repo is not self._rank.local:
            self._share_indexes()
        fitted: list[bool] = []
        for is_first_round in (True, False):
            own = partial(lambda first: fitted.append(self._rank.pull(first)), is_first_round)
            fitted.extend(self._calls.ask("pull", is_first_round, meanwhile=own))
        return all(fitted)

    def fetch(self, copy: Copy) -> None:
        if copy != self._rank.copy:
            self._locate(copy, [self._rank.copy])
        try:
            self._calls.ask("fetch", meanwhile=self._rank.fetch)
        except LostRankError:
            raise
        except CasckptError:
            if not self._uses_twins:
                raise
            # The remote may have failed a rank, while rank 0's own copy is sound.
            self.plan(copy, [])
            self._calls.ask("fetch", meanwhile=self._rank.fetch)

    def apply(self) -> None:
        self._calls.ask("apply", meanwhile=super().apply)

    def _share_indexes(self) -> None:
        """The ranks read the step's indexes between them, and each is then given those that it needs."""
        (source, name), ranks = self._rank.copy, self._readers
        if not ranks or len(hints := source.record(name).packs) <= FEW_PACKS:
            return
        source.refresh(manifests=False)
        paths = [pack.path for pack in map(source.index.packs.get, hints) if pack]
        shares = {rank: (paths[at :: len(ranks)],) for at, rank in enumerate(ranks)}
        for indexes in self._calls.ask_each("read_indexes", shares):
            take_indexes(source, indexes)
        given = {}
        for rank, needs in zip(ranks, self._calls.ask_each("needs", dict.fromkeys(ranks, ())), strict=True):
            routes = list(map(source.index.route, split_ids(needs or b"")))
            if routes and all(routes):
                given[rank] = (indexes_of(source, {entry.pack.id for route in routes for entry in route or ()}),)
        self._calls.ask_each("use", given)

    def _locate(self, copy: Copy, twins: Sequence[Copy]) -> None:
        self._rank.copy = copy
        places = [(None if repo is self._rank.local else repo.url, name.path) for repo, name in (copy, *twins)]
        chosen = self._calls.ask("locate", places)
        self._uses_twins = any(chosen)
        self._readers = [rank for rank, number in enumerate(chosen, 1) if number == 0]
        self._relay.close()
        # It stays open: a rank that is short of memory reads again while it restores.
        if blind := [rank for rank, number in enumerate(chosen, 1) if number is None]:
            self._relay.enter_context(relaying(self._calls.connection, copy.repo.backend, blind))


def lead(
    calls: Channel, own: Restorer, local: Repo, run: str, seats: Sequence[Seat], choose: Callable[[Restorers], int]
) -> int:
    with ExitStack() as relay:
        return calls.lead(partial(choose, _EveryRank(calls, own, _Rank(own, local, run, seats[0]), seats, relay)))


def follow(calls: Channel, own: Restorer, local: Repo, run: str, seat: Seat, views: Views) -> int:
    rank = _Rank(own, local, run, seat)

    def locate(places: list[_Place]) -> int | None:
        """The number of the first place where this rank can read the manifest by itself."""
        for number, (url, path) in enumerate(places):
            with suppress(CasckptError):
                if (repo := views(url) if url else local) and path in repo.backend.list(path.rpartition("/")[0] + "/"):
                    rank.copy = Copy(repo, _parsed(path))
                    return number
        url, path = places[0]
        relayed = Repo(RelayedBackend(calls.connection, url or local.url), local.threads, findings=Findings())
        rank.copy = Copy(views_made.enter_context(closing(relayed)), _parsed(path))
        return None

    def newest(of_run: str, after: int) -> tuple[str, bytes] | None:
        """A step that a former rank 0 committed on this node."""
        with suppress(CasckptError):
            for checkpoint in History.listed(local, of_run).checkpoints[-1:]:
                if checkpoint.sequence > after and checkpoint.in_parts:
                    path = checkpoint.open()[0].name.path
                    return path, local.get(path)
        return None

    steps = (newest, locate, rank.plan, rank.read_indexes, rank.needs, rank.use, rank.pull, rank.fetch, own.apply)
    with ExitStack() as views_made:
        return int(calls.follow({step.__name__: step for step in steps}))


def _parsed(path: str) -> ManifestName:
    name = ManifestName.parse(path)
    assert name
    return name
