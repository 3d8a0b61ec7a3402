"""A file object for libraries that finish a file even when we abandon it."""

from mep_cli.formats.interface import Sink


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
