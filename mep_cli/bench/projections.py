"""Races of the public `project` under `jit`, on arrays that are already on the device.

The rivals called "post" follow the maths of https://spaces.ac.cn/archives/11784.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.bench.data import HARD, MARGIN, Shape, check
from mep_cli.bench.timing import Call, Setup, Timed, compare, race
from mep_cli.jax.projection import gap, project
from mep_cli.kernels.signature import KernelName
from mep_cli.rules import marks
from mep_cli.rules.dtypes import dtype_named, target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm
from mep_cli.rules.spelling import FLAGS

# The post's L2 is timed on as many rows as make this many pairs, if one row's fit.
_QUADRATIC_PAIRS = 2**28


def _clamp(scores: jax.Array, mask: jax.Array, level: jax.Array | float = 0.5) -> jax.Array:
    """Reads and writes the same bytes as a projection, and solves nothing."""
    return jnp.where(mask, jnp.maximum(scores, level), jnp.minimum(scores, level - MARGIN))


def _post_l1(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Sort each row; the level is the entry with as many above it as there are positives."""
    ordered = jnp.sort(scores + MARGIN * ~mask, axis=1)
    rank = scores.shape[1] - 1 - mask.sum(axis=1)
    return _clamp(scores, mask, ordered[jnp.arange(len(scores)), rank][:, None])


def _post_l2(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Evaluate phi at every breakpoint, in n-by-n work, and interpolate where it crosses zero."""

    def level(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, positive = row
        u = x + MARGIN * ~positive
        knots = jnp.sort(u)
        distances = knots[:, None] - u
        phi = jnp.where((distances > 0) == positive, distances, 0).sum(axis=1)
        return jnp.interp(0, phi, knots)

    together = max(1, 2**22 // scores.shape[1] ** 2)
    return _clamp(scores, mask, jax.lax.map(level, (scores, mask), batch_size=together)[:, None])


def _numpy_l1(scores: np.ndarray, mask: np.ndarray, positives: int) -> np.ndarray:
    """The fastest peer: selection in linear time, for rows that all have as many positives."""
    margin, rank = scores.dtype.type(MARGIN), scores.shape[1] - 1 - positives
    u = np.where(mask, scores, scores + margin)
    u.partition(rank, axis=1)
    level = u[:, rank, None]
    return np.where(mask, np.maximum(scores, level), np.minimum(scores, level - margin))


class Sample(NamedTuple):
    scores: np.ndarray
    mask: np.ndarray
    as_labels: bool = False
    copies: int | None = None  # Of the rows. By default, enough to fill the device.


def _on_device(setup: Setup, function: Callable[..., jax.Array], given: Sample) -> Call:
    scores, positives, as_labels, copies = given
    if as_labels:
        positives = np.nonzero(positives)[1].astype(np.int32).reshape(len(scores), -1)
    placed = jax.device_put((scores, positives), setup.placement.device, may_alias=False)
    if (copies := copies or setup.copies_of(scores.size)) > 1:
        placed = [jnp.tile(array, (copies, 1)) for array in placed]
    return Call(partial(jax.jit(function), *placed), placed[0].size, jax.block_until_ready)


def _checked(name: str, call: Call, given: Sample, norm: Norm, ours: bool = False) -> Call:
    targets = np.asarray(call.function()[: len(given.scores)])
    return replace(call, note=check(name, targets, given.scores, given.mask, norm, ours))


@cache  # So that inputs of one shape share a compilation.
def _projection(norm: Norm, kernel: KernelName, keyword: str) -> Callable[..., jax.Array]:
    return lambda x, y: project(x, margin=MARGIN, norm=norm, kernel=kernel, **{keyword: y})


def _ours(setup: Setup, given: Sample, norm: Norm, kernel: KernelName) -> Call:
    function = _projection(norm, kernel, "labels" if given.as_labels else "mask")
    return _checked(f"the {kernel} kernel", _on_device(setup, function, given), given, norm, True)


@jax.enable_x64(True)
def against_peers(setup: Setup, shape: Shape, with_post: bool) -> list[Timed]:
    given, kernels = Sample(shape.scores(), shape.mask()), [setup.placement.kernel]
    if setup.kernel == "auto" and kernels == ["native"]:
        kernels.append("portable")
    calls = {f"{k} {n.upper()}": _ours(setup, given, n, k) for k in kernels for n in setup.norms}
    calls["clamp"] = _on_device(setup, _clamp, given)
    # In half types NumPy is very slow or cannot sort, and the post's sums are useless.
    scores, mask = given.scores.astype(np.promote_types(shape.dtype, np.float32)), given.mask
    by_numpy = Call(partial(_numpy_l1, scores, mask, shape.positives), scores.size)
    calls["NumPy"] = _checked("NumPy", by_numpy, Sample(scores, mask), "l1")
    left_out = []
    for norm in setup.norms if with_post else ():
        name, post = f"post {norm.upper()}", _post_l1 if norm == "l1" else _post_l2
        rows = shape.rows if norm == "l1" else _QUADRATIC_PAIRS // shape.classes**2
        if not rows:
            note = f"does not fit: its n-by-n array takes {shape.classes**2 * 4e-9:,.0f} GB a row"
            left_out.append(Timed(name=name, note=note))
            continue
        part = Sample(scores[:rows], mask[:rows], copies=1)
        call = calls[name] = _checked(name, _on_device(setup, post, part), part, norm)
        if rows < shape.rows:
            call.note = "; ".join(filter(None, [call.note, f"timed on {rows:,} rows"]))
    results = race(setup, calls)
    for peer in ("clamp", "NumPy"):
        compare(results.values(), results[peer])
    return [*results.values(), *left_out]


@jax.enable_x64(True)
def _against_the_first(setup: Setup, inputs: dict[str, Sample], norm: Norm) -> list[Timed]:
    calls = {
        f"{norm.upper()} {name}": _ours(setup, given, norm, setup.placement.kernel)
        for name, given in inputs.items()
    }
    results = list(race(setup, calls).values())
    compare(results, results[0], next(iter(inputs)))
    return results


def _variants(setup: Setup, inputs: dict[str, Sample]) -> Iterator[Timed]:
    for norm in setup.norms:
        yield from _against_the_first(setup, inputs, norm)


def other_forms(setup: Setup, shape: Shape) -> Iterator[Timed]:
    scores, mask = shape.scores(), shape.mask()
    inputs = {"float32": Sample(scores, mask), "label ids": Sample(scores, mask, as_labels=True)}
    for dtype in ("float16", "bfloat16", "float64"):
        inputs[dtype] = Sample(scores.astype(dtype_named(dtype)), mask)
    return _variants(setup, inputs)


def hard_scores(setup: Setup, shape: Shape) -> Iterator[Timed]:
    scores, mask, rng = shape.scores(), shape.mask(), np.random.default_rng(2)
    hard = {name: Sample(make(scores, mask, rng), mask) for name, make in HARD.items()}
    return _variants(setup, {"normal": Sample(scores, mask)} | hard)


def growth(setup: Setup, shape: Shape) -> Iterator[Timed]:
    """Neither size fits the cache. The smaller one's memory may be reused, which favours it."""
    shape = replace(shape, rows=3 * shape.rows)
    small = Sample(shape.scores(), shape.mask(), copies=1)
    return _variants(setup, {"12M entries": small, "120M entries": small._replace(copies=10)})


def own_scores(setup: Setup, own: Sample) -> Iterator[Timed]:
    normal = Shape(len(own.scores), own.scores.shape[1], dtype=own.scores.dtype).scores()
    return _variants(setup, {"normal": Sample(normal, own.mask), "yours": own})


def _load(path: str) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError) as error:
        raise MepError(f"{path}: is not a .npy file that can be read ({error}).") from None


@jax.enable_x64(True)
def read_own(path: str, mask_path: str | None, labels_path: str | None, entries: int) -> Sample:
    """The user's rows, cut or repeated to so many entries."""
    if (mask_path is None) == (labels_path is None):
        raise MepError("name the positives with either --mask or --labels.")
    terms = marks.Terms(mask_path or labels_path or "", FLAGS)
    scores, given = _load(path), _load(terms.name)
    if scores.ndim != 2 or not scores.size:
        raise MepError(f"{path}: has shape {scores.shape}. Give a matrix.")
    n = scores.shape[1]
    rows = np.arange(max(1, entries // n)) % len(scores)
    if mask_path:
        marks.is_one_row_for_all(given.shape, scores.shape, terms, may_be_common=False)
        mask = marks.as_mask(given[rows], terms, marks.place_in((len(rows), n)))
    else:
        marks.has_label_axis(given.shape, scores.shape, terms)
        ids = marks.as_labels(given[rows], n, terms, marks.place_in(given[rows].shape))
        mask = np.zeros((len(rows), n + 1), bool)  # The last column takes the labels of -1.
        np.put_along_axis(mask, ids.reshape(len(rows), -1), True, axis=1)
    own = Sample(scores[rows].astype(target_dtype(scores.dtype, path)), mask[:, :n].copy())
    if np.isnan(gap(own.scores, own.mask)).any():
        raise MepError(f"{path}: has invalid rows, such as NaN. Time a file without them.")
    return own
