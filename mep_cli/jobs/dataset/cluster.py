"""Runs a dataset's shards on a Dask cluster that shares our file system."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mep_cli.jobs.dataset.pairing import Shard
from mep_cli.jobs.dataset.running import Failure, attempt
from mep_cli.jobs.solving.environment import share_the_gpu
from mep_cli.jobs.stages import Progress
from mep_cli.rules.errors import MepError, SystemFailure
from mep_cli.storage.installation import this_build
from mep_cli.storage.paths import absolute

T = TypeVar("T")

_CONNECT_SECONDS = 4
_RETRIES = 2


def _run_shard(work: Callable[[Shard], T], build: str, shard: Shard) -> T | Failure:
    """Bad input is a result. Any other error is raised, so that Dask tries again."""
    if this_build() != build:  # It joined after the workers were checked.
        raise MepError(_differs("a worker", this_build(), build))
    share_the_gpu()
    try:
        return work(shard)
    except SystemFailure:
        raise
    except MepError as error:
        return Failure(shard.name, str(error))


def _differs(worker: str, theirs: str, ours: str) -> str:
    return f"{worker} has {theirs}, but this is {ours}. Install the same mep on the whole cluster."


def _lost(cause: str = "") -> MepError:
    return MepError(
        f"the Dask scheduler was lost, or dropped the job{cause}. Check its log, and that this mep "
        "is installed on it and on the workers; then run again with --resume."
    )


def _check_workers(client: Any) -> None:
    # Functions are sent by name, so this one asks each worker's own mep.
    for worker, answer in client.run(this_build, on_error="return").items():
        if answer != this_build():
            theirs = answer if isinstance(answer, str) else f"another mep or none ({answer})"
            raise MepError(_differs(f"the Dask worker {worker}", theirs, this_build()))


@contextmanager
def _without_logs() -> Iterator[None]:
    """Dask logs what we report, with tracebacks, and each of its loggers has a level of its own."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _client(address: str) -> Any:
    if not address.startswith(("tcp://", "tls://")):
        raise MepError(f"--scheduler {address}: give the address as tcp://HOST:PORT.")
    try:
        from distributed import Client
    except ImportError:
        raise MepError(
            "--scheduler needs Dask. In mep's folder, run: pip install '.[dask]'"
        ) from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise MepError(
            f"--scheduler {address}: no Dask scheduler answers ({error.__cause__ or error}). "
            "Check the address that `dask scheduler` printed."
        ) from None


@contextmanager
def connect(address: str) -> Iterator[Any]:
    with _without_logs():
        client = _client(address)
        try:
            _check_workers(client)
            yield client
        except (OSError, CancelledError) as error:
            raise _lost(f" ({error})") from None
        finally:
            with suppress(Exception):
                client.close(timeout=_CONNECT_SECONDS)


def run_on(
    client: Any, shards: Sequence[Shard], work: Callable[[Shard], T], progress: Progress
) -> Iterator[T | Failure]:
    """Workers have folders of their own, so any path that `work` holds must be absolute."""
    from distributed import as_completed

    futures = client.map(
        partial(_run_shard, work, this_build()),
        [replace(shard, sources=shard.sources.moved(absolute)) for shard in shards],
        key=f"mep-{os.urandom(8).hex()}",
        pure=False,
        retries=_RETRIES,
    )
    names = {future.key: shard.name for future, shard in zip(futures, shards, strict=True)}
    progress(0, len(shards))
    for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
        if future.cancelled():
            raise _lost()
        yield attempt(names[future.key], future.result)
        future.release()  # Else Dask would redo it if its worker died.
        progress(done, len(shards))
