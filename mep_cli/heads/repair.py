"""Finds the nearest head in which some rows meet a margin, and others keep their answers.

`promises.py` says what each row needs. It is the problem of `ascent.py` with the margins as
constraints, and the old head as W0. Two solvers take turns, in `_nearest`, until one has an answer:

- `_Passes` are quick where rows leave each other room, and never end where there is no head.
- `_Exact`, on `active_set.py`, is slower, but only it can prove a contradiction.

Rows that are close to their margins are asked for a little more, a *cushion*, which absorbs a
solver's last error and the rounding of the weights. The stored weights are then checked in float64.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import numpy as np

from mep_cli.heads.active_set import ActiveSet, Demands, Infeasible, Undecided
from mep_cli.heads.ascent import Ascent, Tools
from mep_cli.heads.promises import Contradiction, Head, Problem, giving_way
from mep_cli.heads.state import ClassLists, Embeddings, State, padded
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, cast, finfo
from mep_cli.rules.errors import MepError

__all__ = ["Contradiction", "Head", "Repair", "repair"]

_CUSHION = 0.002  # Of the margin.

# The passes:
_ROOM, _RELAXATION = 4, 1.5  # `portable` explains them. They only change the speed.
_PLAIN_SWEEPS = 30  # Over so few, relaxation saves more than momentum does.
_USUAL_REVIEWS = 20  # Passes that take more are slow.
_SWEEP_WORK = 100_000  # Beside that of its rows.

# The exact solver:
_USUAL_SHARE, _EVEN_SHARE, _AMPLE_SHARE = 0.1, 1, 4  # Its work, over that of the passes.
_NEW_DEMANDS = 200  # For each look at all the rows.
_MOST_STALLS = 20  # Looks that take the head no farther.
_MOST_ROUNDINGS = 60  # Tries at storing a head.
_MOST_DETOUR = 100  # Times the least distance. A head beyond that is no repair of the old one.


class _Momentum:
    """Nesterov's, from sweep to sweep. It saves most of them where rows press on each other."""

    def __init__(self, state: State, rows: np.ndarray) -> None:
        self._state, self._streak = state, 0
        owners = state.lists.owners
        self._entries = np.flatnonzero(np.isin(owners, rows, kind="table"))
        self._owners, self._ids = owners[self._entries], state.lists.ids[self._entries]
        self._last_duals = self._pushed_duals = state.lists.duals[self._entries]
        self._last_weights, self._last_biases = state.weights.copy(), state.biases.copy()

    def push(self) -> np.ndarray:
        """Carries the last move on. Returns the rows that it pushed, which must be swept next."""
        state, duals = self._state, self._state.lists.duals[self._entries]
        move = duals - self._last_duals
        has_overshot = (duals - self._pushed_duals) @ move < 0
        self._streak = 0 if has_overshot else self._streak + 1
        share = self._streak / (self._streak + 3)
        self._last_duals, self._pushed_duals = duals, duals + share * move
        state.lists.duals[self._entries] = self._pushed_duals

        moving = np.flatnonzero(move)
        classes = np.flatnonzero(np.bincount(self._ids[moving]))
        for now, last in (state.weights, self._last_weights), (state.biases, self._last_biases):
            reached = now[classes]
            now[classes] = reached + share * (reached - last[classes])
            last[classes] = reached
        return self._owners[moving]


class _Passes:
    """The quick solver, in float32. Its properties tell when the exact one should have a turn.

    `work` is in rough nanoseconds. It is counted, not timed, so that results can be repeated.
    """

    def __init__(self, problem: Problem, tools: Tools) -> None:
        (weight, bias), rows = problem.old, len(problem.places)
        classes, width = weight.shape
        self._problem, (noise, rounding) = problem, problem.errors
        self._state = State(
            embeddings=Embeddings(
                problem.values, np.zeros(width, np.float32), scale=1, constant=bias is not None
            ),
            weights=padded(weight),
            biases=np.zeros(classes, np.float32) if bias is None else bias.astype(np.float32),
            # Any gives the same head. This one keeps the duals' squares within float32's range.
            penalty=float(np.clip(problem.lengths.max() ** 2, 1e-30, 1e30)),
            places=problem.places,
            softness=np.zeros(rows, np.float32),
            margins=np.maximum(problem.aims - noise, 0).astype(np.float32),
            positives=problem.labels.sizes.astype(np.int32),
            lists=problem.labels.take(np.arange(rows)),
        )
        self._ascent = Ascent(self._state, tools, seed=0)
        self._cushions = _CUSHION * problem.margin + 2 * noise + rounding
        # Kept rows get a cushion only once they are in the way, so that the rest move nothing.
        self._is_pressed = problem.is_given.copy()
        self._has_settled = True
        self.lack_digits = False  # Whether float32 keeps them from settling within the cushions.
        self._strains = [np.inf]  # For each slow round: how much of the pulls cancels.
        self._step_work = 100 + width if tools.is_native else 40_000
        self._review_work = rows * (self._step_work + classes * width / 25)
        self.work = 0.0  # It is infinite once float32 has overflowed.

    @property
    def are_slow(self) -> bool:
        return not self._has_settled or self._ascent.reviews > _USUAL_REVIEWS

    @property
    def are_strained(self) -> bool:
        """Rows that pull ever harder, and move nothing, hint at a contradiction."""
        return self._strains[-1] > 3 * min(self._strains[-4:])

    @property
    def have_overshot(self) -> bool:
        """Whether the kept rows' cushions add over 0.2% to the distance, as the duals tell."""
        lists, problem = self._state.lists, self._problem
        duals = lists.duals[~problem.is_given[lists.owners]]
        pull = float(np.maximum(duals, 0).sum()) / self._state.penalty
        return _CUSHION * problem.margin * pull > 0.002 * (self._changes()[1] ** 2).sum()

    def pulls(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class that is pushed down in a row: that row's first label, it, and how hard."""
        lists = self._state.lists
        entries = np.flatnonzero(lists.duals < 0)
        ups = lists.ids[lists.starts[lists.owners[entries]]]
        return ups, lists.ids[entries], -lists.duals[entries]

    def round(self) -> Head | None:
        """A review, which may find that the head is done, and else some sweeps."""
        problem, state, is_pressed = self._problem, self._state, self._is_pressed
        state.margins[is_pressed] = (problem.aims + self._cushions)[is_pressed]
        name = f"round {self._ascent.reviews + 1}"
        leads = self._ascent.review(_ROOM, problem.margin, name).leads
        self.work += self._review_work
        is_short = ~(leads >= state.margins - self._cushions / 2)
        if self._has_settled and not is_short.any():
            head = problem.old.moved(*self._changes())
            if not (is_short := problem.lacks(head) != 0).any():
                return head
            self._cushions[is_short & is_pressed] *= 2
        if self.lack_digits:
            self._cushions *= 2
        is_pressed |= is_short
        is_pressed[state.lists.owners[state.lists.duals != 0]] = True
        state.margins[is_pressed] = (problem.aims + self._cushions)[is_pressed]

        # The lists go stale, so it does not pay to sweep them to the end at once.
        self._has_settled, error = self._sweep(until=1.3 * self.work + 3 * self._review_work + 5e6)
        self.lack_digits = not self._has_settled and error < self._grain() < problem.margin / 50
        if self.are_slow:
            self._strains.append(np.abs(state.lists.duals).sum() / (self._changes()[1] ** 2).sum())
        return None

    def _sweep(self, until: float) -> tuple[bool, float]:
        """Whether every row came within a quarter of its cushion, and the last greatest error."""
        rows = contested = self._ascent.contested()
        momentum, limits = None, (self._cushions / 4) ** 2
        for turn in count(1):
            if momentum is None and (self.are_slow or turn > _PLAIN_SWEEPS):
                momentum = _Momentum(self._state, contested)
            order, residuals = self._ascent.sweep(rows, 1 if momentum else _RELAXATION)
            worst = (residuals / limits[order]).max(initial=0)
            self.work += _SWEEP_WORK + len(rows) * self._step_work if worst < np.inf else np.inf
            if (has_settled := worst <= 1 and rows is contested) or not self.work < until:
                break
            moving = order[residuals > 0]
            if momentum and worst > 1:
                moving = np.flatnonzero(np.bincount(np.append(moving, momentum.push())))
            rows = contested if worst <= 1 or turn % 10 == 0 else moving
        return has_settled, residuals.max(initial=0) ** 0.5

    def _grain(self) -> float:
        """The error below which float32 cannot take the row that pulls hardest."""
        lists = self._state.lists
        effects = np.abs(lists.duals) * self._problem.lengths[lists.owners] ** 2
        return 2 * float(finfo(FLOAT32).eps) * effects.max() / self._state.penalty

    def _changes(self) -> tuple[np.ndarray, np.ndarray]:
        """The classes that have moved, and by what."""
        state, (weight, bias) = self._state, self._problem.old
        classes = np.unique(state.lists.ids[state.lists.duals != 0])
        end = Head(state.weights[classes, : weight.shape[1]], state.biases[classes])
        start = Head(
            cast(weight[classes], FLOAT32),
            np.zeros(len(classes)) if bias is None else cast(bias[classes], FLOAT32),
        )
        return classes, end.joined() - start.joined()


class _Exact:
    """The exact solver. It feeds the active set with the demands that the rows miss by most.

    It multiplies the features with `units`. Any but 1 make it easier, and change what is nearest.
    """

    def __init__(self, problem: Problem, units: np.ndarray, tools: Tools) -> None:
        self._problem, self._units, self._tools = problem, units, tools
        self._old, self._active = problem.old.joined(), ActiveSet(len(units))
        self._classes, self._changes = np.empty(0, int), np.empty((0, len(units)))
        self._cushions = _CUSHION * problem.margin * problem.is_given

    def _demands(self, aims: np.ndarray) -> tuple[Demands, np.ndarray]:
        """The active ones and some more, with their floors."""
        problem, active, head = self._problem, self._active.demands, self._old.copy()
        head[self._classes] += self._changes
        ups, downs, leads = problem.contests(problem.old.split(head))
        short = np.flatnonzero(leads < aims)
        lacks = (aims - leads)[short] / problem.lengths[short]
        worst = short[np.argsort(-lacks)[:_NEW_DEMANDS]]
        rows = np.append(active.rows, worst)
        ups, downs = np.append(active.ups, ups[worst]), np.append(active.downs, downs[worst])
        vectors = np.ones((len(rows), len(self._units)))
        vectors[:, : problem.values.shape[1]] = problem.values[problem.places[rows]]
        floors = aims[rows] - np.einsum("ij,ij->i", vectors, self._old[ups] - self._old[downs])
        # A kept row's need is its old lead summed in another order, and that is no reason to move.
        floors[np.abs(floors) < 1e-7 * problem.errors[0][rows]] = 0
        return Demands(rows, ups, downs, vectors * self._units), floors

    def solve(self) -> bool:
        """Whether it found a head of real numbers."""
        problem = self._problem
        aims, farthest, stalls = problem.aims + self._cushions, 0.0, 0
        while stalls < _MOST_STALLS:
            demands, floors = self._demands(aims)
            if not len(floors):
                return True
            try:
                self._classes, changes, was_unmet = self._active.meet(demands, floors)
            except Undecided:
                return False
            except Infeasible as proof:
                if problem.needs[proof.rows].any():
                    raise Contradiction(problem.places[proof.rows]) from None
                return False  # These are kept ties, which only their cushions ask to gain.
            self._changes = changes * self._units
            if not was_unmet:
                return True
            self._tools.progress(len(self._active.demands.rows), None, "rows at their limit")
            # Each demand that joins takes the head farther, unless rounding has taken over.
            stalls += not (distance := float(np.linalg.norm(changes))) > farthest
            farthest = max(farthest, distance)
        return False

    def stored(self) -> Head | None:
        """The solution in the head's dtype, or None if rounding keeps losing a row.

        A cushion grows only once rounding has made its row short, since some have no room.
        """
        problem, growing = self._problem, np.zeros(len(self._cushions))
        last_bits = float(finfo(problem.old.dtype).eps) * np.linalg.norm(self._old[self._classes])
        farthest = _MOST_DETOUR * (np.linalg.norm(self._changes) + last_bits)
        for _ in range(_MOST_ROUNDINGS):
            # Where a change should be 0, its last error could round a weight the wrong way.
            counts = np.abs(self._changes) * problem.sizes > 1e-9 * problem.margin
            head = problem.old.moved(self._classes, self._changes * counts)
            lacks = problem.lacks(head)
            if not len(short := np.flatnonzero(lacks)):
                return head
            # The worst error tells what the next rounding may do to any of them.
            errors = (lacks[short] / problem.lengths[short]).max() * problem.lengths[short]
            growing[short] = np.maximum(1.5 * growing[short], errors)
            self._cushions[short] += growing[short]
            has_overflowed = not np.isfinite(lacks).all()
            if has_overflowed or not self.solve() or np.linalg.norm(self._changes) > farthest:
                break
        return None


def _solutions(problem: Problem, tools: Tools) -> Iterator[_Exact]:
    """In real numbers, the nearest first.

    Features may be too far apart in size for float64. So each further try enlarges the smallest.
    """
    shares = problem.sizes / problem.sizes.max()
    shares[shares == 0] = 1
    for least in (0, 1e-6, 1e-3, 1):
        if least == 0 or least > shares.min():
            exact = _Exact(problem, np.maximum(least / shares, 1), tools)
            if exact.solve():
                yield exact


def _exactly(problem: Problem, tools: Tools) -> Head:
    """The first solution that survives rounding to the head's dtype."""
    dtype, exact = problem.old.dtype, None
    for exact in _solutions(problem, tools):
        if (head := exact.stored()) is not None:
            return head
    fix = "leave out rows that nearly coincide but have different answers"
    if exact is None or dtype == FLOAT64:
        raise MepError(
            "float64 is too coarse to find a head for these rows, or to prove that there is none. "
            f"So {fix}; --give-way 0.99 does that for kept rows."
        )
    raise MepError(
        f"a head that serves these rows exists, but rounding it to {dtype.name} loses their "
        f"margins. Convert the head to {'float64' if dtype == FLOAT32 else 'float32'}, or {fix}; "
        "--give-way 0.99 does that for kept rows."
    )


def _hardest_classes(
    ups: np.ndarray, downs: np.ndarray, pulls: np.ndarray, most: int
) -> np.ndarray:
    """Those that pull hardest against each other. In a contradiction, that grows without end."""
    ones, others, pulls = np.append(ups, downs), np.append(downs, ups), np.tile(pulls, 2)
    chosen = np.array([np.bincount(ones, pulls).argmax()])
    while len(chosen) < most:
        links = np.bincount(ones, pulls * np.isin(others, chosen))
        links[chosen] = -1
        chosen = np.append(chosen, links.argmax())
    return np.sort(chosen)


def _exact_work(demands: int, classes: int, width: int) -> float:
    """What the exact solver may take for so many demands, as `_Passes` counts work."""
    active = min(demands, (classes - 1) * (width + 1))
    return 2e7 + active * (2e5 + 2 * active * width + 2 * active**2)


def _nearest(problem: Problem, tools: Tools) -> Head:
    """The exact solver gets a turn whenever its share of the passes' work will pay for one.

    A contradiction among a few classes is quicker to prove, and has fewer rows. So the turns are
    on 2 classes, then 3, 4, 6, 9 and so on, and only the last is on all of them.
    """
    passes, (classes, width) = _Passes(problem, tools), problem.old.weight.shape
    few, spent = 2, 0.0
    while (head := passes.round()) is None:
        if passes.work == np.inf:
            return _exactly(problem, tools)
        if not passes.are_slow:
            continue
        ups, downs, pulls = passes.pulls()
        share = _EVEN_SHARE if problem.is_lopsided else _USUAL_SHARE
        usual, ample = share * passes.work, _AMPLE_SHARE * passes.work
        budget = ample if passes.are_strained else usual
        while few < len(np.union1d(ups, downs)):
            hardest = _hardest_classes(ups, downs, pulls, few)
            demands = int((np.isin(ups, hardest) & np.isin(downs, hardest)).sum())
            if spent + (work := _exact_work(demands, few, width)) > budget:
                break
            if len((part := problem.among(hardest)).places):
                next(_solutions(part, tools), None)  # It raises if they contradict each other.
            few, spent = few + few // 2, spent + work
        if _exact_work(len(pulls), classes, width) < (ample if passes.lack_digits else budget):
            return _exactly(problem, tools)

    budget = max(_AMPLE_SHARE * passes.work, 1e9)  # A nearer head is worth a second.
    if passes.have_overshot and _exact_work(len(passes.pulls()[0]), classes, width) < budget:
        with suppress(MepError):  # The nearer head may not survive rounding.
            return _exactly(problem, tools)
    return head


@dataclass(frozen=True, kw_only=True)
class Repair:
    head: Head
    distance: float  # From the old head: the root of the sum of squares.
    classes_moved: int
    rows_short: int  # Of those to mend: how many missed the margin before.
    gave_way: np.ndarray  # The kept rows that were let go.
    changed: np.ndarray  # Those of them that have another answer now.


def _distances(old: Head, new: Head) -> np.ndarray:
    """For each class."""
    squares = np.zeros(len(old.weight))
    for before, after in zip(old, new, strict=True):
        if before is not None and after is not None:
            changed = np.nonzero(before != after)
            changes = after[changed].astype(float) - before[changed].astype(float)
            squares += np.bincount(changed[0], changes**2, len(squares))
    return squares**0.5


@np.errstate(all="ignore")  # The passes may overflow float32, and a bias of -inf rules a class out.
def repair(
    old: Head,
    values: np.ndarray,
    labels: ClassLists,
    margin: float,
    tools: Tools,
    cosine: float | None = None,
) -> Repair:
    """The first `values` have the `labels`, where a row may have none. The others are kept."""
    first_kept = len(labels.sizes)
    given, kept = np.flatnonzero(labels.sizes), np.arange(first_kept, len(values))
    leads = old.contests(values, given, labels.take(given)).leads
    cannot_move = (old.bias is None) & ~values[given].any(axis=1) & (leads < margin)
    if len(hopeless := given[cannot_move | ~(leads > -np.inf)]):
        raise Contradiction(hopeless[:1])
    choices, _, gaps = old.contests(values, kept, None)
    labels = ClassLists.of(
        np.append(labels.sizes, np.ones_like(kept)), np.append(labels.ids, choices)
    )
    needs = np.append(np.full(first_kept, margin), np.minimum(gaps, margin))

    new, gave_way = old, kept[:0]
    if len(short := given[leads < margin]):
        gave_way = giving_way(values, labels, given, short, kept, cosine)
        places = np.append(given, np.setdiff1d(kept, gave_way, assume_unique=True))
        problem = Problem(
            old=old,
            values=values,
            margin=margin,
            places=places,
            labels=labels.take(places),
            needs=needs[places],
            is_given=places < first_kept,
        )
        new = _nearest(problem, tools)
    changed = new.contests(values, gave_way, None).ups != choices[gave_way - first_kept]
    return Repair(
        head=new,
        distance=float(np.linalg.norm(distances := _distances(old, new))),
        classes_moved=int(np.count_nonzero(distances)),
        rows_short=len(short),
        gave_way=gave_way - first_kept,
        changed=gave_way[changed] - first_kept,
    )
