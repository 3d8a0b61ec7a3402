"""How work tells how far it has come."""

from collections.abc import Callable

from mep_cli.rules.notes import Note

# Called with how many are done, how many there are if that is known, and their unit if not rows.
Progress = Callable[..., None]
Announce = Callable[[Note], None]  # For what is to be said beforehand.


def no_progress(done: float, total: float | None, unit: str = "rows") -> None:
    """For callers that show none."""
