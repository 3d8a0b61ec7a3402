"""Runs a dataset's shards on a Dask cluster that shares our file system."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from mep_cli import __version__
from mep_cli.environment import share_the_gpu
from mep_cli.rules.errors import MepError, SystemFailure
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.shards.pairing import Shard
from mep_cli.shards.running import Runner, Work

T = TypeVar("T")

_CONNECT_SECONDS = 4
_RETRIES = 2


@cache
def this_build() -> str:
    """With a digest of the sources, since installs from two commits can have one version."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    digest = hashlib.sha256(sources.replace(b"\r\n", b"\n")).hexdigest()
    return f"mep {__version__} ({digest[:8]})"


def _check_build(worker: str, theirs: str, ours: str) -> None:
    if theirs != ours:
        raise MepError(
            f"{worker} has {theirs}, but this is {ours}. Install the same mep on the whole cluster."
        )


def _on_a_worker(work: Work[T], build: str, shard: Shard) -> T | MepError:
    """Bad input is returned. Any other error is raised, so that Dask tries again."""
    _check_build("a worker", this_build(), build)  # It may have joined since they were checked.
    share_the_gpu()
    try:
        return work(shard, no_progress)
    except SystemFailure:
        raise
    except MepError as error:
        return MepError(str(error))


def _result(future: Any) -> Any:
    if isinstance(result := future.result(), MepError):
        raise result
    return result


class _Cluster(Runner):
    """Workers have folders of their own, so any path that the work holds must be absolute."""

    def __init__(self, client: Any, progress: Progress) -> None:
        super().__init__(progress)
        self._client = client

    def _start(self, work: Work[T], shards: list[Shard]) -> Iterator[tuple[str, Callable[[], T]]]:
        from distributed import as_completed

        futures = self._client.map(
            partial(_on_a_worker, work, this_build()),
            [Shard(shard.name, shard.sources.moved(os.path.abspath)) for shard in shards],
            key=f"mep-{os.urandom(8).hex()}",
            pure=False,
            retries=_RETRIES,
        )
        names = {future.key: shard.name for future, shard in zip(futures, shards, strict=True)}
        self.progress(0, len(shards))
        for future in as_completed(futures, loop=self._client.loop):
            if future.cancelled():
                raise CancelledError
            yield names[future.key], partial(_result, future)
            future.release()  # Else Dask would redo it if its worker died.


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
def connect(address: str, progress: Progress) -> Iterator[Runner]:
    with ExitStack() as stack:
        # Dask logs what we report, with tracebacks, and each of its loggers has its own level.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        client = _client(address)
        try:
            # Functions are sent by name, so this one asks each worker's own mep.
            for worker, answer in client.run(this_build, on_error="return").items():
                theirs = answer if isinstance(answer, str) else f"another mep or none ({answer})"
                _check_build(f"the Dask worker {worker}", theirs, this_build())
            yield _Cluster(client, progress)
        except (OSError, CancelledError) as error:
            cause = f" ({error})" if str(error) else ""
            raise MepError(
                f"the Dask scheduler was lost, or dropped the job{cause}. Check its log, and that "
                "this mep is installed on it and on the workers; then run again with --resume."
            ) from None
        finally:
            with suppress(Exception):
                client.close(timeout=_CONNECT_SECONDS)
