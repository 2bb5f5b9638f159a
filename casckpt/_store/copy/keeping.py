"""Pulls a step into the local store while it is read for a resume, so that each chunk is fetched and decoded once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from casckpt._base.errors import CasckptError
from casckpt._format.pack import Encoded
from casckpt._store.copy.difference import recoder
from casckpt._store.history.checkpoints import Copy
from casckpt._store.repo.bases import Bases, stored_places
from casckpt._store.repo.chunks import Chunk
from casckpt._store.repo.reader import ChunkReader
from casckpt._store.repo.repo import Repository
from casckpt._store.repo.transfer import ChunkSink, lacking
from casckpt._store.repo.writer import WriteSession, write_session


class ChunkKeeper:
    """Stores the chunks that a reader reads, as a pull would. It commits nothing, and its failure stops no read."""

    def __init__(self, writer: WriteSession, copy: Copy) -> None:
        self._writer = writer
        self.error: CasckptError | None = None
        """The error that has stopped it, if any."""
        wanted = stored_places(copy.repo.contents(copy.name))
        reader = ChunkReader([copy])
        writer.repo.read_indexes()
        self._missing = lacking(writer, wanted)
        reader.locate_chunks(dict.fromkeys(self._missing, 0))  # With no size, as the other reader counts them.
        bases = Bases(keeps_everything=True)
        self._recode = recoder(reader, writer.repo, wanted, dict(self._missing), bases, pulling=True)
        self._sink = ChunkSink(writer)

    def recode(self, chunk: Chunk) -> list[Encoded]:
        return self._recode(chunk) if chunk.chain and chunk.chain[-1].id in self._missing else []

    def add(self, parts: list[Encoded]) -> None:
        if self._missing:
            with self._stopping_at_an_error():
                self._sink.add(parts)

    def stop(self) -> None:
        """Makes what it has kept durable. It keeps nothing more."""
        if self._missing:
            with self._stopping_at_an_error():
                self._writer.flush()
        self._missing = {}

    @contextmanager
    def _stopping_at_an_error(self) -> Iterator[None]:
        try:
            yield
        except CasckptError as error:
            self._missing = {}
            self.error = error


@contextmanager
def keeping(local: Repository, copy: Copy) -> Iterator[ChunkKeeper | None]:
    """Gives a keeper for the chunks of a remote's step, or None if it cannot begin. A pull afterwards says why."""
    with ExitStack() as session:
        keeper = None
        with suppress(CasckptError):
            keeper = ChunkKeeper(session.enter_context(write_session(local)), copy)
        yield keeper
        if keeper:
            keeper.stop()
