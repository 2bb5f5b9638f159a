"""Gets one step's bytes to the ranks that resume from it, from whichever copy is intact."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, UnreachableError, warn
from casckpt._distributed.coordinator import Restorers
from casckpt._format.record import Record
from casckpt._run.finder import Finder
from casckpt._run.rotation import Rotation
from casckpt._store.copy.keeping import keeping
from casckpt._store.copy.reduction import Reduction
from casckpt._store.copy.repair import repair
from casckpt._store.copy.sync import copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy
from casckpt._store.history.history import History
from casckpt._store.history.loading import open_step
from casckpt._store.history.parts import LostPartError, commit_in_parts, is_mostly_held, open_root
from casckpt._store.history.retention import rules_of


class StepFetcher:
    """Chooses among a step's copies for all ranks, and repairs or completes the local one."""

    def __init__(self, finder: Finder, rotation: Rotation, restorers: Restorers, *, pulls: bool) -> None:
        """With `pulls`, a remote's step is also copied into the local store."""
        self._finder, self._rotation, self._restorers, self._pulls = finder, rotation, restorers, pulls
        self.source = finder.local
        """The store that most of the step came from."""
        self.received = 0
        """The bytes that it gave."""

    def fetch(self, checkpoint: Checkpoint) -> Record:
        """Reads and checks all that the state needs. If the exact step is lost, a rounded copy does, with a warning."""
        errors: list[CasckptError] = []
        best = checkpoint.copies[0].name.variant
        if all(copy.in_parts for copy in checkpoint.variants[0]):
            checkpoint = self._pushed(checkpoint, errors)
        pull = self._pulls and not self._whole_here(checkpoint.copies)
        for copies in checkpoint.variants:
            try:
                record = self._finder.passing_over_silence(partial(self._fetch_variant, copies, pull))
            except DamagedError as error:
                errors.append(error)
                continue
            if errors and record.precision and copies[0].name.variant != best:
                warn(f"RESUMING FROM THE ROUNDED COPY in {self.source.url}, as {errors[0]}")
            return record
        raise errors[0]

    def _fetch_variant(self, copies: list[Copy], pull: bool) -> Record:
        """Reads the local store's copy, after repairing it from the remotes if need be, or else the remotes'."""
        local, views = self._finder.local, list(self._finder.views.values())
        remote = [copy for copy in copies if copy.repo is not local]
        if not (here := self._whole_here(copies)):
            return self._fetch_copies(sorted(copies, key=lambda copy: copy.in_parts), pull)
        try:
            return self._fetch_copies(here, twins=remote)
        except DamagedError as error:
            try:
                if views:
                    repair(local, Checkpoint(here), views)
                    return self._fetch_copies(self._local_twins(here[0]), twins=remote)
            except NoSpaceError:
                self._rotation.make_room()
                if remote:  # Reading from there needs no room.
                    return self._fetch_copies(remote)
            raise error

    def _fetch_copies(self, copies: list[Copy], pull: bool = False, twins: Sequence[Copy] = ()) -> Record:
        """Has the ranks read from these copies of one variant. The `twins` are for a rank that cannot reach those."""
        local, before = self._finder.local, {copy.repo: copy.repo.received for copy in copies}
        copy = (open_root(Checkpoint(copies)) or open_step(Checkpoint(copies)))[0] if copies[1:] else copies[0]
        others = [other for other in copies if other != copy and other.repo is not local]
        self._restorers.plan(copy, [*others, *twins])
        record = copy.repo.record(copy.name)
        if not self._restorers.pull():
            self._rotation.make_room()  # Or the part that did fit would fill the disk until the next save.
        if pull and copy.repo is not local:
            self._fetch_and_pull(copy, others)
        else:
            self._restorers.fetch(copy)
        self.source = max(before, key=lambda repo: repo.received - before[repo])
        self.received = self.source.received - before[self.source]
        return record

    def _fetch_and_pull(self, copy: Copy, others: list[Copy]) -> None:
        """Keeps each chunk on the disk as it is read for the state, and then pulls whatever the state did not need."""
        finder = self._finder
        is_whole_here = self._restorers.nodes == 1 and not copy.repo.root(copy.name)
        try:
            with keeping(finder.local, copy) if is_whole_here else nullcontext() as keeper:
                finder.keeper = keeper
                self._restorers.fetch(copy)
        finally:
            finder.keeper = None
        try:
            if keeper and isinstance(keeper.error, NoSpaceError):
                raise keeper.error
            self._pull(copy, others)
        except (NoSpaceError, DamagedError, UnreachableError) as error:
            # The state has its bytes by now. The rest, such as an attached file, may be damaged or out of reach.
            if isinstance(error, NoSpaceError):
                self._rotation.make_room()
            warn(f"step {copy.name.step} is restored straight from the remote, as it cannot be copied: {error}")

    def _pull(self, copy: Copy, others: list[Copy]) -> None:
        """Completes the step in the local store, unless it is spread over the nodes."""
        local, keep = self._finder.local, rules_of(self._rotation.keep)
        if self._restorers.nodes > 1 and copy.repo.root(copy.name):
            return  # The chunks that the ranks have pulled serve the next save, and need no manifest.
        if self._restorers.nodes > 1 and not is_mostly_held(local, contents := copy.repo.contents(copy.name)):
            commit_in_parts(local, replace(copy.repo.record(copy.name), keep=keep), contents)
            return
        local.refresh(packs=False)
        copy_checkpoints([Checkpoint([copy, *others])], local, Reduction(keep=keep), pulling=True)

    def _pushed(self, checkpoint: Checkpoint, errors: list[CasckptError]) -> Checkpoint:
        """Pushes a step that is only in parts to a remote, since the ranks may now need each other's parts.

        Returns it with its new copy. If that fails, the parts serve as far as the ranks are where they were.
        """
        views = {source.sync: view for source, view in self._finder.views.items() if source.sync}
        takers = [sync for sync in views if not sync.reduction.only]
        for sync in sorted(takers, key=lambda sync: bool(sync.reduction.precision)):
            try:
                sync.push_through(views[sync], Checkpoint(checkpoint.variants[0]))
                there = History.listed(views[sync], checkpoint.run).with_id(checkpoint.id)
                return Checkpoint([*checkpoint.copies, *(there.copies if there else [])])
            except LostPartError as error:
                if not (others := [copy for copy in checkpoint.copies if not copy.in_parts]):
                    raise
                errors.append(error)
                return Checkpoint(others)
            except CasckptError as error:
                warn(f"step {checkpoint.step} is only on the nodes' disks, and could not be pushed: {error}")
        return checkpoint

    def _whole_here(self, copies: Iterable[Copy]) -> list[Copy]:
        return [copy for copy in copies if copy.repo is self._finder.local and not copy.in_parts]

    def _local_twins(self, copy: Copy) -> list[Copy]:
        """Lists the local store, and returns its whole copies of the same variant, or else `copy` itself."""
        listed = History.listed(self._finder.local, copy.name.run).copies
        return self._whole_here(twin for twin in listed if twin.name.is_twin_of(copy.name)) or [copy]
