"""Runs a dataset's shards on a Dask cluster that shares our file system."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mep_cli.jobs.dataset.pairing import Shard
from mep_cli.jobs.dataset.running import Failure, attempt
from mep_cli.jobs.stages import Progress
from mep_cli.rules.errors import MepError
from mep_cli.storage.paths import absolute

T = TypeVar("T")

_CONNECT_SECONDS = 4
_RETRIES = 2


def _run_shard(work: Callable[[Shard], T], shard: Shard) -> T | Failure:
    """Bad input is a result. Any other error is raised, so that Dask tries again."""
    try:
        return work(shard)
    except MepError as error:
        return Failure(shard.name, str(error))


@contextmanager
def connect(address: str) -> Iterator[Any]:
    if not address.startswith(("tcp://", "tls://")):
        raise MepError(f"--scheduler {address}: give the address as tcp://HOST:PORT.")
    try:
        from distributed import Client
    except ImportError:
        raise MepError(
            "--scheduler needs Dask. In mep's folder, run: pip install '.[dask]'"
        ) from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise MepError(
            f"--scheduler {address}: no Dask scheduler answers ({error.__cause__ or error}). "
            "Check the address that `dask scheduler` printed."
        ) from None
    with client:
        yield client


def run_on(
    client: Any, shards: Sequence[Shard], work: Callable[[Shard], T], progress: Progress
) -> Iterator[T | Failure]:
    """Workers have folders of their own, so any path that `work` holds must be absolute."""
    from distributed import as_completed

    futures = client.map(
        partial(_run_shard, work),
        [replace(shard, sources=shard.sources.moved(absolute)) for shard in shards],
        key=f"mep-{os.urandom(8).hex()}",
        pure=False,
        retries=_RETRIES,
    )
    names = {future.key: shard.name for future, shard in zip(futures, shards, strict=True)}
    progress(0, len(shards))
    for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
        if future.cancelled():
            raise MepError(
                "the Dask scheduler dropped the job. Check its log, and that mep is installed on "
                "it and on the workers; then run again with --resume."
            )
        yield attempt(names[future.key], future.result)
        future.release()  # Else Dask would redo it if its worker died.
        progress(done, len(shards))
