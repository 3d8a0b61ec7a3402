"""Which mep this is."""

import hashlib
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from mep_cli import __version__


@cache
def this_build() -> str:
    """With a digest of the sources, since installs from two commits can have one version."""
    package, sources = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        sources.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"mep {__version__} ({sources.hexdigest()[:8]})"


def has_entry_points(group: str) -> bool:
    """Whether any installed package has one. Importing importlib.metadata would take longer."""
    for folder in sys.path:
        for listed in Path(folder).glob("*-info/entry_points.txt"):
            with suppress(OSError):
                if f"[{group}]".encode() in listed.read_bytes():
                    return True
    return False
