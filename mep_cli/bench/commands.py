"""Races of whole commands, on files that each makes in the current folder."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.bench import timing
from mep_cli.bench.data import MARGIN, Shape, unit_vectors
from mep_cli.bench.timing import Call, Command, Setup, Timed, compare, race
from mep_cli.commands.project import project
from mep_cli.job.options import (
    NamingOptions,
    OutputOptions,
    ProjectionOptions,
    RowOptions,
    RunOptions,
)
from mep_cli.job.parse import job_of
from mep_cli.kernels.native import loader
from mep_cli.rules.hints import Hints
from mep_cli.rules.spelling import FLAGS

_TURNS = 5

_CREATE = """
import os, sys
os.mkdir("out")
for i in range(int(sys.argv[1])):
    with open(f"out/{i}", "wb", buffering=0) as file:
        file.write(b"0")
        os.fsync(file.fileno())
"""

# Tiles of 1,000 rows into one array, which is as fast as NumPy gets without holding 4 GB.
PRODUCT = """
import sys, numpy as np
rows, classes = np.load(sys.argv[1]), np.load("classes.npy")
out = np.empty((1000, len(classes)), np.float32)
for start in range(0, len(rows), len(out)):
    tile = rows[start : start + len(out)]
    np.matmul(tile, classes.T, out=out[: len(tile)])
"""

# The same with a mapped corpus, and tiles of its classes.
_CORPUS_PRODUCT = """
import numpy as np
rows, classes = np.load("rows.npy"), np.load("classes.npy", mmap_mode="r")
out = np.empty((len(rows), 2000), np.float32)
for tile in np.split(classes, range(2000, len(classes), 2000)):
    np.matmul(rows, tile.T, out=out[:, : len(tile)])
"""

# How a library reads the file `sys.argv[1]`, and writes it again.
_REWRITE = {
    "csv": "import polars; polars.read_csv(sys.argv[1]).write_csv('out')",
    "ndjson": "import polars; polars.read_ndjson(sys.argv[1]).write_ndjson('out')",
    "parquet": "import pyarrow.parquet as pq; table = pq.read_table(sys.argv[1]); "
    "pq.write_table(table, 'out', use_dictionary=['label'], write_statistics=['label'])",
    "stream": "import pyarrow as pa; table = pa.ipc.open_stream(sys.argv[1]).read_all(); "
    "writer = pa.ipc.new_stream('out', table.schema); writer.write_table(table); writer.close()",
}


def _python(code: str, *arguments: str) -> Command:
    return [sys.executable, "-c", code, *arguments]


def _mep(setup: Setup, line: str) -> Command:
    line += f" --margin {MARGIN}"
    if not line.startswith("stats"):
        line += f" --norm {setup.norms[0]} -q"
    if line.startswith("project"):
        line += f" --device {setup.device} --kernel {setup.kernel}"
    return [sys.executable, "-m", "mep_cli", *line.split()]


def _once(setup: Setup, name: str, line: str) -> Timed:
    seconds, megabytes = timing.run(_mep(setup, line))
    return Timed(name=name, seconds=seconds, peak_megabytes=megabytes)


def _note(result: Timed, ratio: float, note: str) -> None:
    result.ratios, result.note = {"rival": ratio}, note


def _project_and_verify(setup: Setup, shape: Shape) -> dict[str, Command]:
    np.save("x", shape.scores())
    np.save("mask", shape.mask())
    timing.run(_mep(setup, "project x.npy --mask mask.npy -o targets.npy"))
    ours = _mep(setup, "project x.npy --mask mask.npy -o out")
    direct = [*ours, "--device", "cpu", "--kernel", "direct"]
    return {
        "project": ours,
        "verify --scores": _mep(setup, "verify targets.npy --scores x.npy --mask mask.npy"),
    } | ({} if loader.why_missing() else {"project --kernel direct": direct})


def large(setup: Setup, shape: Shape) -> Iterable[Timed]:
    """A virtual machine may be slow to get new pages, so `cp` is quickest straight after itself."""
    cp = ["sh", "-c", "cp x.npy out && sync out"]
    commands = {"cp and sync": cp, "cp and sync, again": cp} | _project_and_verify(setup, shape)
    copy, again, ours, verify, *direct = results = race(setup, commands, _TURNS).values()
    for each in (ours, *direct):
        note = f"against cp and sync; {each.time / again.time:.2f} against the second"
        _note(each, each.time / copy.time, note)
    _note(verify, verify.time / ours.time, "against project")
    return results


def start_up(setup: Setup, shape: Shape) -> Iterable[Timed]:
    commands = {"import numpy": _python("import numpy")} | _project_and_verify(setup, shape)
    commands["stats"] = _mep(setup, "stats x.npy --mask mask.npy")
    numpy, *ours = results = race(setup, commands, turns=21).values()
    for result in ours:
        _note(result, result.time / numpy.time, "against import numpy")
    return results


def shards(setup: Setup, shape: Shape, count: int) -> Iterable[Timed]:
    for name, array in (("x", shape.scores()), ("mask", shape.mask())):
        np.save(name, array)
        Path(name).mkdir()
        for i, part in enumerate(np.split(array, count)):
            np.save(f"{name}/{i}", part)
    commands = {
        "one file": _mep(setup, "project x.npy --mask mask.npy -o out"),
        "shards": _mep(setup, "project x --mask mask -o out"),
        "create and sync": _python(_CREATE, str(count)),
        "create none": _python(_CREATE, "0"),
    }
    one, many, creating, start = results = race(setup, commands, _TURNS).values()
    ratio = (many.time - (creating.time - start.time)) / one.time
    _note(many, ratio, "less creating and syncing, against one file")
    return results


def _lists(array: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(array.reshape(-1), array.shape[1])


def _save_table(path: str, kind: str, layout: str, shape: Shape) -> None:
    if layout == "lists":
        columns = {"logits": _lists(shape.scores())}
    else:
        columns = {f"class_{i}": x for i, x in enumerate(shape.scores().T.copy())}
    columns["label"] = shape.labels()
    if layout == "columns and text":
        columns["text"] = [f'Item {row}, or "that one"' for row in range(shape.rows)]
    table = pa.table(columns)
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=len(table), use_dictionary=["label"])
    elif kind == "stream":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
    else:
        import polars

        getattr(polars.from_arrow(table), f"write_{kind}")(path)


def table(setup: Setup, kind: str, layout: str, shape: Shape) -> Iterable[Timed]:
    rival = "polars" if "polars" in _REWRITE[kind] else "pyarrow"
    if not find_spec(rival):
        return [Timed(name="project", note=f"install {rival} to time it")]
    _save_table("big", kind, layout, shape)
    _save_table("tiny", kind, layout, Shape(8, 10))
    timing.run(_mep(setup, "project big --labels :label -o out"))
    timing.run(_mep(setup, "verify out --labels :label --scores big"))
    rewrite = f"import os, sys; {_REWRITE[kind]}; os.fsync(os.open('out', os.O_RDONLY))"
    commands = {}
    for path, suffix in (("big", ""), ("tiny", ", 8 rows")):
        commands[f"{rival}{suffix}"] = _python(rewrite, path)
        commands[f"project{suffix}"] = _mep(setup, f"project {path} --labels :label -o out")
    theirs, ours, their_start, our_start = results = race(setup, commands, _TURNS).values()
    ratio = (ours.time - our_start.time) / (theirs.time - their_start.time)
    _note(ours, ratio, f"{ours.time / theirs.time:.2f} with start-up")
    for result in results:
        result.work = f", {Path('big').stat().st_size / 1e6:,.0f} MB"
    return results


def peaks(setup: Setup, suffix: str, shape: Shape) -> list[Timed]:
    """The smaller file has a quarter of the rows, which is still enough to fill every buffer."""
    results = []
    for rows in (max(1, shape.rows // 4), shape.rows):
        np.save("x", Shape(rows, shape.classes).scores())
        # `project` makes the file to read too, with other positives, so that rows still move.
        timing.run(_mep(setup, f"project x.npy --positive-columns 0 -o in{suffix}"))
        size = f"{Path(f'in{suffix}').stat().st_size / 1e6:,.0f} MB"
        line = f"project in{suffix} --positive-columns 1 -o out{suffix}"
        results.append(_once(setup, size, line))
    smaller, larger = (result.peak_megabytes or 1 for result in results)
    _note(results[1], larger / smaller, "in memory, against the smaller")
    return results


def mining(setup: Setup, rows: int, classes: int, width: int) -> list[Timed]:
    np.save("classes", unit_vectors(classes, width, 1))
    jobs = {}
    for name, count in (("tiny", 8), ("rows", rows), ("tenfold", 10 * rows)):
        np.save(name, unit_vectors(count, width, 0))
        np.save(f"{name}-y", Shape(count, classes).labels())
        jobs[name] = f"{name}.npy --dot classes.npy --labels {name}-y.npy --sparse 32"
    timing.run(_mep(setup, f"project {jobs['rows']} -o targets.npz"))
    verify = _once(setup, "verify --scores", f"verify targets.npz --scores {jobs['rows']}")
    tenfold = _once(setup, "project, ten times the rows", f"project {jobs['tenfold']} -o out")
    commands = {}
    for name, suffix in (("rows", ""), ("tiny", ", 8 rows")):
        commands[f"project{suffix}"] = _mep(setup, f"project {jobs[name]} -o out")
        commands[f"NumPy{suffix}"] = _python(PRODUCT, f"{name}.npy")
    ours, theirs, our_start, their_start = results = race(setup, commands, _TURNS).values()
    ours.ratios = {"NumPy": (ours.time - our_start.time) / (theirs.time - their_start.time)}
    return [*results, tenfold, verify]


def corpus(setup: Setup, rows: int, classes: int, width: int) -> list[Timed]:
    """Start-up counts, since it includes a first pass over the corpus."""
    np.save("classes", unit_vectors(classes, width, 1))
    np.save("rows", unit_vectors(rows, width, 0))
    np.save("y", Shape(rows, classes).labels())
    job = "rows.npy --dot classes.npy --labels y.npy --sparse 32"
    commands = {
        "project": _mep(setup, f"project {job} -o t.npz"),
        "NumPy": _python(_CORPUS_PRODUCT),
    }
    ours, theirs = race(setup, commands, _TURNS).values()
    ours.ratios = {"NumPy": ours.time / theirs.time}
    return [ours, theirs, _once(setup, "verify --scores", f"verify t.npz --scores {job}")]


# The scores and the options of a command. Each of the next four functions saves files of so many
# entries, and returns the plain job and the one with the option.
Case = tuple[str, dict[str, Any]]


def with_ids(entries: int) -> tuple[Case, Case]:
    """Top-k logits. A quarter of the labels are absent, as with a small language model."""
    shape, rng, vocabulary = Shape(entries // 32, 32), np.random.default_rng(2), 50_257
    scores, places = -np.sort(shape.scores()), shape.labels()
    ids = rng.integers(0, vocabulary, (shape.rows, 1)) + np.arange(33) * 1499
    ids = (ids % vocabulary).astype(np.int32)
    labels = ids[np.arange(shape.rows), np.where(rng.random(shape.rows) < 0.25, 32, places)]
    np.savez("in", x=scores, ids=ids[:, :32], y=labels, own=scores[:, -1] - 1, place=places)
    options = {"ids": ":ids", "labels": ":y", "label_scores": ":own"}
    return ("in.npz:x", {"labels": ":place"}), ("in.npz:x", options)


def with_top(entries: int) -> tuple[Case, Case]:
    scores = Shape(entries // 64, 64).scores()
    np.save("x", scores)
    np.save("mask", scores >= np.sort(scores)[:, -8, None])
    return ("x.npy", {"mask": "mask.npy"}), ("x.npy", {"top": 8})


def with_bounds(entries: int) -> tuple[Case, Case]:
    shape = Shape(entries // 100, 100)
    np.save("x", 1 / (1 + np.exp(-shape.scores())))
    np.save("y", shape.labels())
    return ("x.npy", {"labels": "y.npy"}), ("x.npy", {"labels": "y.npy", "bounds": (0, 1)})


def with_by(key_type: str, entries: int) -> tuple[Case, Case]:
    """The same table, with a list on each line or with one candidate on each."""
    shape = Shape(entries // 100, 100)
    scores, mask, rows = shape.scores(), shape.mask(), np.arange(shape.rows)
    keys = pa.array(rows).cast(key_type)
    lists = {"query": keys, "x": _lists(scores), "hit": _lists(mask)}
    lines = {"query": keys.take(rows.repeat(100)), "x": scores.ravel(), "hit": mask.ravel()}
    for name, columns in (("lists", lists), ("lines", lines)):
        pq.write_table(pa.table(columns), f"{name}.parquet", use_dictionary=["query"])
    options = {"mask": ":hit"}
    return ("lists.parquet:x", options), ("lines.parquet:x", options | {"by": ":query"})


def _proved_peaks(setup: Setup, jobs: Iterable[Case]) -> Iterator[float]:
    for scores, options in jobs:
        typed = " ".join(FLAGS.option(*pair) for pair in options.items())
        yield timing.run(_mep(setup, f"project {scores} {typed} -o out")).megabytes
        targets = "out:x" if scores.endswith(":x") else "out"
        timing.run(_mep(setup, f"verify {targets} {typed} --scores {scores}"))


def _in_process(setup: Setup, scores: str, options: Mapping[str, Any]) -> Callable[[], object]:
    def own(group: type) -> dict[str, Any]:
        return {each.name: options[each.name] for each in fields(group) if each.name in options}

    job = job_of(
        "project",
        scores,
        Hints(),
        NamingOptions(**own(NamingOptions)),
        RowOptions(**own(RowOptions)),
    )
    projection = ProjectionOptions(margin=MARGIN, norm=setup.norms[0], **own(ProjectionOptions))
    run = RunOptions(device=setup.device, kernel=setup.kernel)
    return partial(project, job, projection, OutputOptions(output="out"), run)


def option(setup: Setup, save: Callable[[int], tuple[Case, Case]], entries: int) -> list[Timed]:
    """In this process: start-up takes many times as long, so subtracting it would leave noise."""
    jobs = dict(zip(("plain", "with the option"), save(entries), strict=True))
    small = list(_proved_peaks(setup, jobs.values()))
    calls = {name: Call(_in_process(setup, *job), entries) for name, job in jobs.items()}
    results = list(race(setup, calls).values())
    compare(results, results[0])
    tenfold = _proved_peaks(setup, save(10 * entries))
    for result, peak, larger in zip(results, small, tenfold, strict=True):
        result.peak_megabytes, result.note = peak, f"{larger:.0f} MB at ten times the rows"
    return results
