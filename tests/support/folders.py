"""Folders of shards."""

from pathlib import Path

from support.cases import digits_like
from support.files import save_table


def make_shards(names, rows=12, n=5):
    for seed, name in enumerate(names):
        scores, labels, _ = digits_like(rows + seed, n, seed=seed)
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        save_table(f"in/{name}", x=list(scores), y=labels)


def outputs(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes()
        for p in Path(folder).rglob("*")
        if p.is_file() and "_mep" not in p.parts
    }
