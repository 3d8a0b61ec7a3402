"""What a run tells the user beside its results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    text: str
    is_warning: bool = False  # The results may not be what was meant, so -q shows it too.

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.is_warning else self.text


def warning(text: str) -> Note:
    return Note(text, is_warning=True)
