"""The passes in C++: see cpp/ascent.h. The structs mirror cpp/mep.h."""

import numpy as np

from mep_cli.heads.state import ClassLists, Review, State
from mep_cli.kernels.native.c_entry import address, c_struct, run_here
from mep_cli.products.sought import Found


def _ascend(state: State, sweep: bytes | None, review: bytes | None) -> None:
    values, centre, scale, constant = state.embeddings
    scale = np.full(len(centre), scale, np.float32)
    struct = c_struct(
        embeddings=address(values),
        centre=address(centre),
        scale=address(scale),
        weights=address(state.weights),
        biases=address(state.biases),
        places=address(state.places, np.int64),
        softness=address(state.softness),
        margins=address(state.margins),
        positives=address(state.positives, np.int32),
        starts=address(state.lists.starts, np.int64),
        ids=address(state.lists.ids, np.int32),
        duals=address(state.lists.duals),
        width=values.shape[1],
        stride=state.weights.shape[1],
        classes=len(state.weights),
        constant=float(constant),
        penalty=float(state.penalty),
    )
    run_here("mep_ascend_v3", struct, sweep, review)


def sweep(state: State, order: np.ndarray, relaxation: float) -> np.ndarray:
    residuals = np.empty(len(order), np.float32)
    task = c_struct(
        order=address(order, np.int64),
        residuals=address(residuals),
        count=len(order),
        relaxation=float(relaxation),
    )
    _ascend(state, task, None)
    return residuals


def review(
    state: State,
    rows: np.ndarray,
    products: np.ndarray | Found,
    biases: np.ndarray,
    room: int,
    slack: float,
) -> tuple[Review, ClassLists]:
    """What a search has found, with each row's list as its named classes, has the biases in it."""
    count, starts = len(rows), state.lists.starts
    short = products if isinstance(products, Found) else None
    scores = products.scores if isinstance(products, Found) else products
    found, sizes = Review(*np.empty((3, count), np.float32)), np.empty(count, np.int32)
    most = 2 * (starts[rows + 1] - starts[rows]).sum() + room * count
    ids, duals = np.empty(most, np.int32), np.empty(most, np.float32)
    task = c_struct(
        rows=address(rows, np.int64),
        scores=address(scores),
        biases=address(None if short else biases),
        others=address(short.columns if short else None, np.int32),
        own=address(short.own if short else None),
        bars=address(short.bar if short else None),
        **{name: address(array) for name, array in found._asdict().items()},
        sizes=address(sizes, np.int32),
        ids=address(ids, np.int32),
        duals=address(duals),
        count=count,
        length=scores.shape[1],
        room=room,
        slack=float(slack),
    )
    _ascend(state, None, task)
    return found, ClassLists.of(sizes, ids[: sizes.sum()], duals[: sizes.sum()])
