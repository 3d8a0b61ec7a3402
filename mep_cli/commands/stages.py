"""Runs a stage of a job in a thread of its own, a little ahead of the next stage."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, Queue
from typing import TypeVar

from mep_cli.environment import end_start_up
from mep_cli.files.file import BATCH_BYTES, WIDE
from mep_cli.plan.plan import Plan
from mep_cli.rows.batches import Batches
from mep_cli.rows.chunk import Batch

T = TypeVar("T")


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
def overlapped(plan: Plan, batches: Batches, work: Callable[[Batch], T]) -> Iterator[Iterator[T]]:
    """The result of `work` for each batch. Reading, working and the caller all run at once."""
    end_start_up()
    file, is_on_disk = plan.first.file, not any(each.reader.can_stall for each in plan.files)
    if is_on_disk and not plan.classes.matrix and (file.reader.size or BATCH_BYTES) < BATCH_BYTES:
        yield map(work, batches)
    else:
        depth = 1 if len(file.names) > WIDE else 2  # A wide table's batches are larger.
        # A thread that waits on a stalled pipe is left behind.
        with (
            _ahead(batches, is_on_disk, depth) as read,
            _ahead(map(work, read), is_on_disk, depth) as done,
        ):
            yield done
    batches.marker.check_chunks()
