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

# In tiles that stay in the cache, which is as fast as NumPy gets.
PRODUCT = """
import sys, numpy as np
rows, classes = (np.load(path, mmap_mode="r") for path in sys.argv[1:])
out = np.empty((2048, 4096), np.float32)
for part in np.split(rows, range(2048, len(rows), 2048)):
    for tile in np.split(classes, range(4096, len(classes), 4096)):
        np.matmul(part, tile.T, out=out[: len(part), : len(tile)])
"""

_FAISS = """
import sys, faiss, numpy as np
rows, classes = (np.load(path, mmap_mode="r") for path in sys.argv[1:])
faiss.knn(rows, classes, min(32, len(classes)), faiss.METRIC_INNER_PRODUCT)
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
    if line.startswith(("project", "verify")):
        line += f" --margin {MARGIN} --norm {setup.norms[0]} -q"
    if line.startswith("predict"):
        line += f" --device {setup.device} -q"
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
    """`cp` is no rival: its time varies severalfold with the state of the page cache."""
    dd = ["dd", "if=x.npy", "of=out", "bs=4M", "oflag=direct", "conv=fsync"]
    timed: dict[str, Timed] = {}
    for suffix, size in ((", 8 rows", Shape(8, shape.classes)), ("", shape)):
        commands = _project_and_verify(setup, size) | ({} if suffix else {"dd": dd})
        timed |= race(setup, {name + suffix: each for name, each in commands.items()}, _TURNS)
    for name in (name for name in commands if name.startswith("project")):
        ours, copy = timed[name], timed["dd"].time
        ratio = (ours.time - timed[f"{name}, 8 rows"].time) / copy
        _note(ours, ratio, f"against dd, less start-up; {ours.time / copy:.2f} with it")
    verify = timed["verify --scores"]
    _note(verify, verify.time / timed["project"].time, "against project")
    return [timed[name] for name in commands]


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


def _searches(setup: Setup, name: str, rows: int, classes: int, width: int) -> dict[str, Command]:
    """Of new files whose names start so."""
    paths = f"{name}-rows.npy", f"{name}-classes.npy"
    for seed, (path, count) in enumerate(zip(paths, (rows, classes), strict=True)):
        np.save(path, unit_vectors(count, width, seed))
    np.save(f"{name}-y", Shape(rows, classes).labels())
    scores = " --dot ".join(paths)
    job = f"{scores} --labels {name}-y.npy"
    return {
        "project": _mep(setup, f"project {job} --sparse 32 -o {name}.npz"),
        "stats": _mep(setup, f"stats {job}"),
        "predict": _mep(setup, f"predict {scores} --to parquet -o out"),
        "NumPy": _python(PRODUCT, *paths),
        **({"faiss": _python(_FAISS, *paths)} if find_spec("faiss") else {}),
    }


def searches(setup: Setup, rows: int, classes: int, width: int) -> list[Timed]:
    """Start-up is the time on tiny files, so reading, rounding and packing the classes count."""
    large, tiny = (
        _searches(setup, "large", rows, classes, width),
        _searches(setup, "tiny", 8, 40, 8),
    )
    timed = race(setup, large | {f"{name}, tiny": each for name, each in tiny.items()}, _TURNS)
    work = {name: timed[name].time - timed[f"{name}, tiny"].time for name in large}
    for name, seconds in work.items():
        timed[name].ratios = {
            rival: seconds / work[rival] for rival in ("NumPy", "faiss") if rival in work
        }
    job = "large-rows.npy --dot large-classes.npy --labels large-y.npy --sparse 32"
    verify = _once(setup, "verify --scores", f"verify large.npz --scores {job}")
    return [*(timed[name] for name in large), verify]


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
