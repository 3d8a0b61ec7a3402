// Finds the level. Each solver works across rows (a lane is a row) or along one row.
#pragma once

#include "rounding.h"
#include "task.h"

namespace mep {
namespace {

enum Layout { kAcross, kAlong };

constexpr int kRefinements = 8;

// What is known of the rows before they are solved. Along one row, all lanes are equal.
template <class P>
struct Extremes {
  typename P::VF lowest;   // The least positive.
  typename P::VF highest;  // The greatest negative.
  typename P::VF margin;
  typename P::VF bound;  // The level is no less.
  typename P::VI positives;
  typename P::VI open;  // The rows to solve; the other lanes may hold anything.
};

// Padding and ignored entries are negatives of -inf.
template <class P>
struct Entries {
  const typename P::VF* x;
  const typename P::VI* negative;
  typename P::VI* u;  // Scratch for the solver. Unless the loss is wanted, it may be x itself.
  int64_t size;       // In vectors.
};

// floor(phi(level) / slope), where slope = phi(level) - phi(level - 1). The sign is exact, and it
// is zero only at the least level with phi >= 0.
template <Layout L, class P>
MEP_INLINE typename P::VI newton_step(const Entries<P>& entries, typename P::VI level) {
  using VI = typename P::VI;
  constexpr int kRun = 8;  // This many terms cannot overflow a lane.
  VI slope{}, high{}, low{};
  typename P::Sum phi = 0;
  const auto add_run = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    VI sum{};
    for (int64_t j = first; j < first + count; ++j) {
      const VI moves = (level > entries.u[j]) ^ entries.negative[j];
      sum += (level - entries.u[j]) & moves;
      slope -= moves;
    }
    high += sum >> 16;
    low += sum & 0xffff;
  };
  constexpr int64_t kStretch = 128 * kRun;  // Nor can this many overflow `high` or `low`.
  for (int64_t j = 0; j < entries.size;) {
    const int64_t end = min(j + kStretch, entries.size);
    for (; j + kRun <= end; j += kRun) add_run(j, kRun);
    add_run(j, end - j);
    j = end;
    if constexpr (L == kAlong) {
      phi += typename P::Sum{reduce_sum(high)[0]} * 65536 + reduce_sum(low)[0];
      high = low = VI{};
    }
  }
  if constexpr (L == kAlong) {
    const typename P::Sum count = reduce_sum(slope)[0];
    return P::ints(typename P::I((phi < 0 ? phi - count + 1 : phi) / count));
  } else {
    const auto total = P::to_float(high) * 65536 + P::to_float(low);
    const auto ratio = total / P::to_float(max(slope, P::ints(1)));
    const VI whole = P::truncate(ratio);
    return whole + (P::to_float(whole) > ratio);
  }
}

// Finds the least grid point with phi >= 0, by Newton's method inside a bracket.
template <Layout L, class P>
class Newton {
  using VI = typename P::VI;

 public:
  MEP_INLINE Newton(const Extremes<P>& rows, const Entries<P>& entries)
      : rows_(rows), entries_(entries), grid_(rows.lowest, rows.highest, rows.margin) {
    const VI margin = grid_.snap(rows.margin);
    const auto [x, negative, u, size] = entries;
    hi_ = grid_.snap(rows.highest) + margin;
    lo_ = rows.open ? min(grid_.snap(rows.lowest), hi_) : hi_;
    guess_ = rows.bound > rows.lowest ? grid_.snap(rows.bound) : (lo_ + hi_) >> 1;
    guess_ = min(max(guess_, lo_), hi_);
    MEP_PAIRS for (int64_t j = 0; j < size; ++j) u[j] = grid_.snap(x[j]) + (margin & negative[j]);
  }

  // False if there was nothing left to do.
  MEP_INLINE bool step(int round) {
    const VI open = lo_ < hi_;
    if (!any(open)) return false;
    const VI step = newton_step<L>(entries_, guess_);
    hi_ = open & (step >= 0) ? guess_ + (step > 0) : hi_;
    lo_ = open & (step <= 0) ? guess_ - (step < 0) : lo_;
    guess_ -= step;
    // phi is neither convex nor concave, so late rounds bisect to bound the work.
    const VI bisect = (guess_ < lo_) | (guess_ > hi_) | P::ints(-(round >= 16 && round % 2));
    guess_ = bisect ? (lo_ + hi_) >> 1 : guess_;
    return true;
  }

  // It is strictly above the least positive, even if by less than the grid can show.
  MEP_INLINE typename P::VF level() const {
    return max(grid_.value_up(hi_), next_up<P>(rows_.lowest));
  }

 private:
  const Extremes<P>& rows_;
  const Entries<P> entries_;
  const Grid<P> grid_;
  VI lo_, hi_, guess_;
};

template <Layout L, class P>
typename P::VF solve_l2(const Extremes<P>& rows, const Entries<P> entries) {
  Newton<L, P> newton(rows, entries);
  for (int round = 0; newton.step(round);) ++round;
  return newton.level();
}

// The (k+1)-th largest u, for k < Kept, in one pass that keeps each lane's largest in order.
template <int Kept, class P>
MEP_INLINE typename P::VI select_few(const Extremes<P>& rows, const Entries<P>& entries,
                                     typename P::VI least) {
  typename P::VI top[Kept];
  MEP_UNROLL for (auto& kept : top) kept = least;
  for (int64_t j = 0; j < entries.size; ++j) {
    auto u = entries.u[j];
    MEP_UNROLL for (auto& kept : top) {
      const auto smaller = min(kept, u);
      kept = max(kept, u);
      u = smaller;
    }
  }
  MEP_UNROLL for (int k = 1; k < Kept; ++k) least = rows.positives == k ? top[k] : least;
  return least;
}

// The (k+1)-th largest u in [lo, hi]. Each pass counts the entries above a guess and moves one end
// of the bracket to the nearest entry, so ties end the search rather than prolong it.
template <Layout L, class P>
MEP_INLINE typename P::VI select_many(const Extremes<P>& rows, const Entries<P>& entries,
                                      typename P::VI lo, typename P::VI hi) {
  using VI = typename P::VI;
  using VU = typename P::VU;
  const VI k = rows.positives;
  VI from_lo = P::ints(typename P::I(entries.size * (L == kAlong ? P::kLanes : 1)));
  VI past_hi{}, bisect{};
  for (;;) {
    const VI open = rows.open & (lo < hi);
    if (!any(open)) return lo;
    const VI between = from_lo - past_hi;
    const auto fraction = (P::to_float(from_lo - k) - 0.5f) / P::to_float(between);
    const auto estimate = from_key<P>(lo) * (1 - fraction) + from_key<P>(hi) * fraction;
    const VI middle = (lo >> 1) + (hi >> 1);
    const VI guess = min(max(bisect ? middle : to_key<P>(estimate), lo), hi - 1);

    // Unsigned distances wrap, which makes the nearest entry above the guess the farthest.
    VU nearest = ~VU{}, farthest{};
    VI above{};
    MEP_PAIRS for (int64_t j = 0; j < entries.size; ++j) {
      const VU distance = (VU)guess - (VU)entries.u[j];
      nearest = min(nearest, distance);
      farthest = max(farthest, distance);
      above -= entries.u[j] > guess;
    }
    if constexpr (L == kAlong) {
      nearest = reduce_min(nearest);
      farthest = reduce_max(farthest);
      above = reduce_sum(above);
    }
    const VI lower = open & (above <= k), raise = open & (above > k);
    hi = lower ? max((VI)((VU)guess - nearest), lo) : hi;
    lo = raise ? (VI)((VU)guess - farthest) : lo;
    lo = open & (above == k) ? hi : lo;
    hi = above == k + 1 ? lo : hi;
    past_hi = lower ? above : past_hi;
    from_lo = raise ? above : from_lo;
    bisect = ~bisect & ((from_lo - past_hi) * 4 > between * 3);
  }
}

template <Layout L, class P>
MEP_APART typename P::VF solve_l1(const Extremes<P>& rows, const Entries<P>& given) {
  using VI = typename P::VI;
  const Entries<P> entries = given;  // A local copy cannot alias the stores.
  const VI margin = (VI)rows.margin;
  MEP_PAIRS for (int64_t j = 0; j < entries.size; ++j) {
    entries.u[j] = add_up_key<P>(entries.x[j], (typename P::VF)(margin & entries.negative[j]));
  }
  const VI lo = to_key<P>(flush<P>(rows.bound));
  if constexpr (L == kAcross) {
    const auto most = reduce_max(rows.open & rows.positives)[0];
    if (most < 2) return from_key<P>(select_few<2>(rows, entries, lo));
    if (most < 4) return from_key<P>(select_few<4>(rows, entries, lo));
    if (most < 6) return from_key<P>(select_few<6>(rows, entries, lo));
    if (most < 8) return from_key<P>(select_few<8>(rows, entries, lo));
  }
  return from_key<P>(select_many<L>(rows, entries, lo, add_up_key<P>(rows.highest, rows.margin)));
}

template <class P>
struct Solved {
  typename P::VF level, loss, detail;  // As `Solution` in signature.py has them.

  MEP_INLINE void take(int lane, const Solved& from) {
    level[lane] = from.level[0];
    loss[lane] = from.loss[0];
    detail[lane] = from.detail[0];
  }
};

// What a loss is measured from: see `origin_of` in keys.py.
template <class P>
MEP_INLINE typename P::VF origin_of(typename P::VF lowest, typename P::VF level) {
  return level <= next_up<P>(lowest) ? lowest : level;
}

template <class P, int Count>
struct Sums {
  typename P::VF each[Count];

  MEP_INLINE void add(const Sums& other) {
    MEP_UNROLL for (int i = 0; i < Count; ++i) each[i] += other.each[i];
  }
};

// For each row, the sums of the `Count` terms(j, u - origin), with that offset in floating point.
// Near the level it is far finer than the level's own ulp.
template <Layout L, int Count, class P, class Terms>
MEP_INLINE auto sums_over(const Extremes<P>& rows, const Entries<P>& entries, typename P::VF level,
                          Terms terms) {
  using VF = typename P::VF;
  const VF origin = origin_of<P>(rows.lowest, level);
  Sums<P, Count> sums{};
  for (int64_t j = 0; j < entries.size;) {
    Sums<P, Count> part{};  // One long sum would stall.
    for (const int64_t end = min(j + 256, entries.size); j < end; ++j) {
      part.add(terms(j, entries.x[j] - origin + (entries.negative[j] ? rows.margin : VF{})));
    }
    sums.add(part);
  }
  if constexpr (L == kAlong) {
    for (VF& sum : sums.each) sum = reduce_sum(sum);
  }
  return sums;
}

// Thousands of entries may each move by less than an ulp of the level, so the loss needs the rest
// of the level too. Newton's method finds it, nearly always in one step.
template <Layout L, class P>
void measure_l2(const Extremes<P>& rows, const Entries<P> entries, Solved<P>& solved) {
  using VF = typename P::VF;
  VF rest{};
  const auto terms = [&](int64_t j, VF offset) __attribute__((always_inline)) {
    const auto moves = (offset >= rest) == entries.negative[j];
    const VF distance = moves ? offset - rest : VF{};
    return Sums<P, 3>{moves ? P::floats(1) : VF{}, moves ? offset : VF{}, distance * distance / 2};
  };
  for (int round = 0;; ++round) {
    const auto [count, total, loss] = sums_over<L, 3>(rows, entries, solved.level, terms).each;
    const VF mean = count > 0 ? total / count : rest;
    solved.detail = rest;
    solved.loss = loss;
    if (round == kRefinements || !any(rows.open & (mean != rest))) return;
    rest = mean;
  }
}

// The loss is the sum of the k largest u, less that of the positives.
template <Layout L, class P>
void measure_l1(const Extremes<P>& rows, const Entries<P> entries, Solved<P>& solved) {
  using VF = typename P::VF;
  const auto level = to_key<P>(solved.level);
  const VF one = P::floats(1);
  const auto terms = [&](int64_t j, VF offset) __attribute__((always_inline)) {
    const auto negative = entries.negative[j];
    const auto has_crossed = (entries.u[j] > level) == negative;
    const auto is_tied = from_key<P>(entries.u[j]) == solved.level;
    const VF sign = negative ? one : -one;
    return Sums<P, 4>{has_crossed ? -sign : VF{}, has_crossed ? sign * offset : VF{},
                      is_tied ? one : VF{}, is_tied ? offset : VF{}};
  };
  const auto [places, crossed, ties, tied] =
      sums_over<L, 4>(rows, entries, solved.level, terms).each;
  solved.detail = places / max(ties, one);
  solved.loss = crossed + solved.detail * tied;
}

template <Layout L, class P>
MEP_INLINE Solved<P> solved_at(typename P::VF level, Norm norm, bool with_loss,
                               const Extremes<P>& rows, const Entries<P>& entries) {
  Solved<P> solved;
  solved.level = flush<P>(min(level, add_up<P>(rows.highest, rows.margin)));
  solved.loss = solved.detail = typename P::VF{};
  if (with_loss) (norm == Norm::kL1 ? measure_l1<L, P> : measure_l2<L, P>)(rows, entries, solved);
  return solved;
}

template <Layout L, class P>
MEP_INLINE Solved<P> solve(Norm norm, bool with_loss, const Extremes<P>& rows,
                           const Entries<P>& entries) {
  const auto level = norm == Norm::kL1 ? solve_l1<L>(rows, entries) : solve_l2<L>(rows, entries);
  return solved_at<L>(level, norm, with_loss, rows, entries);
}

}  // namespace
}  // namespace mep
