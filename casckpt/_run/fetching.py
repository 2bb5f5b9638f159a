"""Gets one step's bytes to the ranks that resume from it, from whichever copy is intact."""

from dataclasses import replace

from casckpt._base.errors import CasckptError, DamagedError, NoSpaceError, warn
from casckpt._distributed.team import Restorers
from casckpt._format.record import Record
from casckpt._run.finder import Finder
from casckpt._run.rotation import Rotation
from casckpt._store.copy.repair import repair
from casckpt._store.copy.sync import Reduction, copy_checkpoints
from casckpt._store.history.checkpoints import Checkpoint, Copy, History
from casckpt._store.history.parts import LostPartError, commit_in_parts, is_mostly_held
from casckpt._store.history.retention import rules_of


class StepFetcher:
    def __init__(self, finder: Finder, rotation: Rotation, restorers: Restorers, *, pulls: bool) -> None:
        """With `pulls`, a remote's step is also copied into the local store."""
        self._finder, self._rotation, self._restorers, self._pulls = finder, rotation, restorers, pulls
        self.source, self._received_before = finder.local, 0
        """The store that the step comes from."""

    @property
    def received(self) -> int:
        return self.source.received - self._received_before

    def fetch(self, checkpoint: Checkpoint) -> Record:
        """Reads and checks all that the state needs. A damaged local copy is repaired from the remotes."""
        local = self._finder.local
        errors: list[CasckptError] = []
        best = checkpoint.copies[0].name.variant
        if all(copy.in_parts for copy in checkpoint.variants[0]):
            checkpoint = self._pushed(checkpoint, errors)
        is_here = any(copy.repo is local and not copy.in_parts for copy in checkpoint.copies)
        pull = not is_here and self._pulls
        for variant in checkpoint.variants:
            twins = [copy for copy in variant if copy.repo is not local]
            for copy in sorted(variant, key=lambda copy: copy.in_parts):
                sources = list(self._finder.views.values()) if copy.repo is local and not copy.in_parts else []
                while True:
                    try:
                        record = self._fetch_copy(copy, [twin for twin in twins if twin != copy], pull)
                    except DamagedError as error:
                        errors.append(error)
                    else:
                        if errors and record.precision and copy.name.variant != best:
                            warn(f"RESUMING FROM THE ROUNDED COPY in {copy.repo.url}, as {errors[0]}")
                        return record
                    if not sources:
                        break
                    try:
                        repair(local, Checkpoint([copy]), sources.pop(0))
                    except NoSpaceError as error:
                        errors.append(error)  # The remote's own copy comes next, and needs no room.
                        self._rotation.make_room()
                    copy = self._local_twin(copy)
        raise errors[0]

    def _pushed(self, checkpoint: Checkpoint, errors: list[CasckptError]) -> Checkpoint:
        """A step that is only in parts goes to a remote first, since the ranks may now need each other's parts.

        Returns it with its new copy. If that fails, the parts serve as far as the ranks are where they were.
        """
        views = {source.uploader.destination: view for source, view in self._finder.views.items() if source.uploader}
        for sync in sorted((sync for sync in views if sync.crew.takes_whole_steps), key=lambda sync: sync.rounds):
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

    def _local_twin(self, copy: Copy) -> Copy:
        listed = History.listed(self._finder.local, copy.name.run).copies
        return next((twin for twin in listed if twin.name.is_twin_of(copy.name) and not twin.in_parts), copy)

    def _fetch_copy(self, copy: Copy, twins: list[Copy], pull: bool) -> Record:
        self.source, self._received_before = copy.repo, copy.repo.received
        self._restorers.plan(copy, twins)
        record, obstacle = copy.repo.record(copy.name), None
        if not self._restorers.pull():
            self._rotation.make_room()  # Or the part that did fit would fill the disk until the next save.
        if pull and copy.repo is not self._finder.local:
            try:
                copy = self._pull(copy)
            except (NoSpaceError, DamagedError) as error:
                obstacle = error  # Damage may lie in a part that the state does not need, such as an attached file.
                if isinstance(error, NoSpaceError):
                    self._rotation.make_room()
        self._restorers.fetch(copy)
        if obstacle:
            warn(f"step {record.step} is restored straight from the remote, as it cannot be copied: {obstacle}")
        return record

    def _pull(self, copy: Copy) -> Copy:
        """Completes the step in the local store, unless it is spread over the nodes. Returns the copy to read."""
        local = self._finder.local
        if self._restorers.nodes > 1 and not is_mostly_held(local, contents := copy.repo.contents(copy.name)):
            commit_in_parts(local, replace(copy.repo.record(copy.name), keep=rules_of(self._rotation.keep)), contents)
            return copy
        local.refresh(packs=False)
        copy_checkpoints([Checkpoint([copy])], local, Reduction(keep=rules_of(self._rotation.keep)), pulling=True)
        self._rotation.prune_parts(everywhere=False)
        return self._local_twin(copy)
