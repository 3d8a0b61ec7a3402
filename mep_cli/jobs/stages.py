"""Runs a stage of a job in a thread of its own, a little ahead of the next stage."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from typing import TypeVar

from mep_cli.formats.interface import CHUNK_BYTES, chunk_bytes
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.chunks import Chunk
from mep_cli.jobs.solving.environment import end_start_up

T = TypeVar("T")

# Called with the rows that are done, and how many there are if that is known.
Progress = Callable[[float, float | None], None]


def no_progress(done: float, total: float | None) -> None:
    """For callers that show none."""


@contextmanager
def _ahead(results: Iterable[T], can_wait: bool, depth: int) -> Iterator[Iterator[T]]:
    """Errors arrive in order, after the results that came before them."""
    queue: Queue[tuple[T] | BaseException | None] = Queue(depth)
    stopping = threading.Event()

    def produce() -> None:
        try:
            for result in results:
                queue.put((result,))
                if stopping.is_set():
                    return
            queue.put(None)
        except BaseException as error:
            queue.put(error)

    def consume() -> Iterator[T]:
        while (message := queue.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message[0]

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopping.set()
        with suppress(Empty):  # That leaves room for the one message that may still come.
            while True:
                queue.get_nowait()
        if can_wait:
            thread.join()


@contextmanager
def overlapped(
    arrays: Arrays, chunks: Iterable[Chunk], work: Callable[[Chunk], T]
) -> Iterator[Iterator[T]]:
    """The result of `work` for each chunk. Reading, working and the caller all run at once."""
    end_start_up()
    if arrays.is_small:
        yield map(work, chunks)
        return
    has_large_chunks = chunk_bytes(len(arrays.first.file.names)) > CHUNK_BYTES  # A wide table.
    depth = 1 if has_large_chunks else 2
    # A thread that waits on a stalled pipe is left behind.
    with (
        _ahead(chunks, arrays.is_on_disk, depth) as read,
        _ahead(map(work, read), arrays.is_on_disk, depth) as done,
    ):
        yield done
