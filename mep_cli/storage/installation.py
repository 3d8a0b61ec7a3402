"""Which mep this is."""

import hashlib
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
