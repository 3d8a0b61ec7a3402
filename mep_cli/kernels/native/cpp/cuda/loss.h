// A solved row's loss, and its gradient. ../solve.h and ../gradient.h explain the formulas.
#pragma once

#include "level.h"

namespace mep::gpu {

template <class F>
struct Loss {
  F value, detail;  // As `Solution` in signature.py has them.
};

// A count of entries, and the sum of a number for each.
template <class F>
struct Total {
  F sum;
  int count;

  MEP_DEVICE Total join(const Total& other) const { return {sum + other.sum, count + other.count}; }
};

template <class T, class F = typename T::F>
MEP_DEVICE Loss<F> loss_l2(const Problem<T>& row, F level) {
  constexpr int kRefinements = 8;
  const F origin = origin_of(level, row.lowest);
  F rest = 0;
  const auto offset = [&](F x, bool is_positive) {
    return x - origin + (is_positive ? 0 : row.margin);
  };
  const auto moves = [&](F x, bool is_positive) {
    return (offset(x, is_positive) >= rest) != is_positive;
  };
  for (int round = 0;; ++round) {
    Total<F> offsets{}, squares{};
    row.template visit<true>(row.is_open, moves, [&](F x, bool is_positive) {
      if (!moves(x, is_positive)) return;
      const F distance = offset(x, is_positive) - rest;
      offsets = offsets.join({offset(x, is_positive), 1});
      squares.sum += distance * distance / 2;
    });
    offsets = row.team.combine(offsets);
    const F mean = offsets.count ? offsets.sum / offsets.count : rest;
    if (round == kRefinements || !Team::any(mean != rest)) {
      return {row.team.combine(squares).sum, rest};
    }
    rest = mean;
  }
}

template <class T, class F = typename T::F>
MEP_DEVICE Loss<F> loss_l1(const Problem<T>& row, F level) {
  const F origin = origin_of(level, row.lowest);
  const auto reaches = [&](F x, bool is_positive) {
    return is_positive ? x <= level : add_up(x, row.margin) >= level;
  };
  Total<F> crossed{}, tied{};  // `crossed` counts the places that are left for those that tie.
  row.template visit<true>(row.is_open, reaches, [&](F x, bool is_positive) {
    const F u = is_positive ? x : add_up(x, row.margin);
    const F offset = x - origin + (is_positive ? 0 : row.margin);
    if (u == level) tied = tied.join({offset, 1});
    if (is_positive && u <= level) crossed = crossed.join({-offset, 1});
    if (!is_positive && u > level) crossed = crossed.join({offset, -1});
  });
  crossed = row.team.combine(crossed);
  tied = row.team.combine(tied);
  const F share = F(crossed.count) / F(max(tied.count, 1));
  return {crossed.sum + share * tied.sum, share};
}

// The gradient of the loss of a row that moved, as a function of an entry.
template <class F, Norm kNorm>
class Slope {
 public:
  MEP_DEVICE Slope(F level, F lowest, F detail, F margin)
      : level_(level),
        origin_(origin_of(level, lowest)),
        detail_(detail),
        margin_(margin),
        tied_above_(-add_up(next_up(-level), margin)),
        ceiling_(-add_up(-level, margin)) {}

  MEP_DEVICE F operator()(F x, bool is_positive) const {
    if constexpr (kNorm == Norm::kL2) {
      return is_positive ? fmin(x - origin_ - detail_, F{0})
                         : fmax(x - origin_ + margin_ - detail_, F{0});
    } else if (is_positive) {
      return x < level_ ? -1 : x == level_ ? detail_ - 1 : 0;
    } else {
      return x > ceiling_ ? 1 : x > tied_above_ ? detail_ : 0;
    }
  }

 private:
  F level_, origin_, detail_, margin_, tied_above_, ceiling_;
};

}  // namespace mep::gpu
