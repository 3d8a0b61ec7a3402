"""File objects that stand between a library that writes and our sink."""

from mep_cli.formats.interface import Sink


class Collector:
    """Gathers what a library writes, so that its caller can decide what to pass on."""

    closed = False

    def __init__(self) -> None:
        self._parts: list[memoryview] = []

    def write(self, data: bytes) -> None:
        self._parts.append(memoryview(data))

    def flush(self) -> None:
        """The parts wait for `take`."""

    def close(self) -> None:
        """They can still be taken."""

    def take(self) -> list[memoryview]:
        parts, self._parts = self._parts, []
        return parts


class FooterGuard:
    """Passes writes on only inside `with guard:`.

    A zip or Parquet writer that is dropped after an error still writes its footer, which would make
    a short file look whole.
    """

    closed = False

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._is_open = False

    def write(self, data: bytes) -> int:
        return self._sink.write(data) if self._is_open else len(data)

    def flush(self) -> None:
        """Nothing is held back here."""

    def close(self) -> None:
        """The sink is its owner's to close."""

    def __enter__(self) -> None:
        self._is_open = True

    def __exit__(self, *error: object) -> None:
        self._is_open = False
