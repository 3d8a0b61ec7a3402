// Finds a row's level: the same one as ../solve.h, to the bit.
//
// Each search runs twice. Over the segments' leaders alone it reads no memory, and its answer is
// the first guess for the search over the whole row, which then takes a round or two.
#pragma once

#include "summary.h"

namespace mep::gpu {

// A row that may need solving.
template <class T>
struct Problem {
  using F = typename T::F;

  const Team& team;
  const Summary<T>& summary;
  F lowest, highest, margin;
  bool is_open;  // If not, the team only keeps step with its warp, and its results mean nothing.

  template <bool kWholeRow, class Matters, class Take>
  MEP_DEVICE void visit(bool is_needed, Matters matters, Take take) const {
    if (!is_needed) return;
    if constexpr (kWholeRow) {
      summary.each_that(matters, take);
    } else {
      summary.each_leader(take);
    }
  }
};

template <class F>
struct Phi {
  WideInt<F> value;
  int slope;  // What it exceeds phi at the grid point before by.

  MEP_DEVICE Phi join(const Phi& other) const { return {value + other.value, slope + other.slope}; }

  // About floor(value / slope). The sign is exact, and it is 0 only at the least root.
  MEP_DEVICE Int<F> newton_step() const {
    const auto step = Int<F>(floor(F(value) / F(slope)));
    return value < 0 ? min(step, Int<F>{-1}) : value < slope ? 0 : max(step, Int<F>{1});
  }
};

// The least grid point in [lo, hi] with phi >= 0, by Newton's method inside that bracket.
template <bool kWholeRow, class T, class F = typename T::F>
MEP_DEVICE Int<F> search_l2(const Problem<T>& row, const Grid<F>& grid, Int<F> lo, Int<F> hi,
                            Int<F> level) {
  const Int<F> margin = grid.snap(row.margin);
  const auto u = [&](F x, bool is_positive) { return grid.snap(x) + (is_positive ? 0 : margin); };
  const auto moves = [&](F x, bool is_positive) {
    return (level > u(x, is_positive)) == is_positive;
  };
  for (int round = 0; Team::any(lo < hi); ++round) {
    Phi<F> phi{};
    row.template visit<kWholeRow>(lo < hi, moves, [&](F x, bool is_positive) {
      if (moves(x, is_positive)) phi = phi.join({level - u(x, is_positive), 1});
    });
    phi = row.team.combine(phi);
    if (lo >= hi) continue;
    const Int<F> step = phi.newton_step();
    if (step >= 0) hi = level - (step > 0);
    if (step <= 0) lo = level + (step < 0);
    level -= step;
    // phi is neither convex nor concave, so late rounds bisect to bound the work.
    if (level < lo || level > hi || (round >= 16 && round % 2)) level = (lo + hi) >> 1;
  }
  return hi;
}

template <class T, class F = typename T::F>
MEP_DEVICE F level_l2(const Problem<T>& row) {
  const Grid<F> grid(row.lowest, row.highest, row.margin);
  const Int<F> hi = grid.snap(row.highest) + grid.snap(row.margin);
  const Int<F> lo = row.is_open ? min(grid.snap(row.lowest), hi) : hi;
  const Int<F> guess = search_l2<false>(row, grid, lo, hi, (lo + hi) >> 1);
  // It is strictly above the least positive, even if by less than the grid can show.
  return fmax(grid.value_up(search_l2<true>(row, grid, lo, hi, guess)), next_up(row.lowest));
}

// How the u of a row lie around a guess, as keys.
template <class F>
struct Tally {
  Int<F> below, above;  // The nearest that is no greater, and the nearest that is.
  int excess;           // The negatives that are above it, less the positives that are not.

  MEP_DEVICE Tally join(const Tally& other) const {
    return {max(below, other.below), min(above, other.above), excess + other.excess};
  }
};

// The least key in [lo, hi] with no excess, which is that of the (k+1)-th largest u. An end of the
// bracket always moves to an entry, so ties end the search rather than prolong it.
template <bool kWholeRow, class T, class F = typename T::F>
MEP_DEVICE Int<F> search_l1(const Problem<T>& row, Int<F> lo, Int<F> hi, Int<F> guess) {
  constexpr Int<F> kFar = Limits<F>::kMagnitude;
  const auto u = [&](F x, bool is_positive) {
    return to_key(is_positive ? x : add_up(x, row.margin));
  };
  const auto crosses = [&](F x, bool is_positive) {
    return (u(x, is_positive) > guess) != is_positive;
  };
  int excess_at_lo = 0, excess_at_hi = 0;  // 0 until that end has moved.
  for (int round = 0; Team::any(lo < hi); ++round) {
    guess = max(min(guess, hi - 1), lo);
    Tally<F> tally{-kFar, kFar, 0};
    row.template visit<kWholeRow>(lo < hi, crosses, [&](F x, bool is_positive) {
      const Int<F> key = u(x, is_positive);
      tally = tally.join(key > guess ? Tally<F>{-kFar, key, !is_positive}
                                     : Tally<F>{key, kFar, -is_positive});
    });
    tally = row.team.combine(tally);
    if (lo >= hi) continue;
    if (tally.excess > 0) {
      lo = min(tally.above, hi);
      excess_at_lo = tally.excess;
    } else {
      hi = max(tally.below, lo);
      excess_at_hi = tally.excess;
    }
    if (tally.excess == 1) hi = lo;
    if (tally.excess == 0) lo = hi;

    // A guess that was close stays, and so goes on to the next entry.
    if (abs(tally.excess) <= 3 || (round == 0 && guess == hi)) continue;
    const bool interpolates = excess_at_lo && excess_at_hi && round % 3 != 2;
    const F part = interpolates ? (excess_at_lo - F{0.5}) / (excess_at_lo - excess_at_hi) : F{0.5};
    guess = to_key(from_key<F>(lo) * (1 - part) + from_key<F>(hi) * part);
    if (round >= 16 && round % 2) guess = (lo >> 1) + (hi >> 1);  // This bounds the work.
  }
  return hi;
}

template <class T, class F = typename T::F>
MEP_DEVICE F level_l1(const Problem<T>& row) {
  const F top = add_up(row.highest, row.margin);
  const Int<F> hi = to_key(top), lo = row.is_open ? to_key(row.lowest) : hi;
  const Int<F> guess = search_l1<false>(row, lo, hi, to_key(row.lowest / 2 + top / 2));
  return from_key<F>(search_l1<true>(row, lo, hi, guess));
}

template <Norm kNorm, class T, class F = typename T::F>
MEP_DEVICE F level_of(const Problem<T>& row) {
  if constexpr (kNorm == Norm::kL1) {
    return level_l1(row);
  } else {
    return fmin(level_l2(row), add_up(row.highest, row.margin));
  }
}

}  // namespace mep::gpu
