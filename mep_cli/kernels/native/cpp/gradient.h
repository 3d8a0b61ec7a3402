// The gradient of the loss of rows that were solved before, in one pass.
// `torch/gradient.py` has the same formulas.
#pragma once

#include "bundle.h"

namespace mep {
namespace {

// One row's gradient as a function of an entry, times the row's weight.
template <class P, Norm kNorm>
class Slope {
  using F = typename P::F;
  using VF = typename P::VF;

 public:
  MEP_INLINE Slope(F level, F lowest, F detail, F margin, F weight)
      : detail_(P::floats(detail)), margin_(P::floats(margin)), weight_(P::floats(weight)) {
    if constexpr (kNorm == Norm::kL2) {
      start_ = origin_of<P>(P::floats(lowest), P::floats(level));
    } else {
      start_ = P::floats(level);
      tied_above_ = -add_up<P>(next_up<P>(-start_), margin_);
      ceiling_ = -add_up<P>(-start_, margin_);
    }
  }

  MEP_INLINE VF of_negatives(VF x) const {
    if constexpr (kNorm == Norm::kL2) return weight_ * max(x - start_ + margin_ - detail_, VF{});
    return x > ceiling_ ? weight_ : x > tied_above_ ? weight_ * detail_ : VF{};
  }

  MEP_INLINE VF of_positives(VF x) const {
    if constexpr (kNorm == Norm::kL2) return weight_ * min(x - start_ - detail_, VF{});
    return x < start_ ? -weight_ : x == start_ ? weight_ * (detail_ - 1) : VF{};
  }

 private:
  VF detail_, margin_, weight_;
  VF start_;  // In L2 the origin, and in L1 the level.
  VF tied_above_{}, ceiling_{};
};

template <class T, Norm kNorm>
class Gradients {
  using P = typename T::Work;
  using F = typename P::F;
  using VF = typename P::VF;
  using VI = typename P::VI;
  using Raw = typename T::Raw;
  static constexpr int kLanes = P::kLanes;

 public:
  Gradients(const Task& task, int64_t last) : task_(task), n_(task.classes), last_(last) {}

  void write(int64_t first) const {
    for (int64_t row = first; row < last_; ++row) {
      const F* levels = static_cast<const F*>(task_.levels) + kLevels * row;
      const F floor = load<F>(levels + kFloor);
      const auto* where = task_.where.data ? row_of<uint8_t>(task_.where, row) : nullptr;
      F* to = static_cast<F*>(task_.gradients) + row * n_;
      if (floor == -P::kInf) {
        std::memset(to, 0, n_ * sizeof(F));
      } else if (floor != floor) {
        for (int64_t j = 0; j < n_; ++j) store<F>(to + j, !where || where[j] ? floor : 0);
      } else {
        const F detail = load<F>(static_cast<const F*>(task_.losses) + kLosses * row + kDetail);
        const Slope<P, kNorm> slope(load<F>(levels + kLevel), load<F>(levels + kLowest), detail,
                                    load<F>(row_of<F>(task_.margin, row)),
                                    load<F>(row_of<F>(task_.weights, row)));
        write_moved(row, slope, where, to);
      }
    }
  }

 private:
  // Flags that end before a whole vector does are padded with zeros.
  MEP_INLINE VI flags_at(const uint8_t* flags, int64_t j) const {
    typename VectorOf<uint8_t, kLanes>::type bytes{};
    if (j + kLanes <= n_) {
      bytes = load<decltype(bytes)>(flags + j);
    } else {
      for (int i = 0; j + i < n_; ++i) bytes[i] = flags[j + i];
    }
    return __builtin_convertvector(bytes, VI) != 0;
  }

  MEP_INLINE void write_moved(int64_t row, const Slope<P, kNorm>& slope, const uint8_t* where,
                              F* to) const {
    const Raw* scores = static_cast<const Raw*>(task_.scores) + row * n_;
    const auto* mask = task_.mask.data ? row_of<uint8_t>(task_.mask, row) : nullptr;
    const auto gradient = [&](VF x, int64_t j) __attribute__((always_inline)) {
      VF found = slope.of_negatives(x);
      if (mask) found = flags_at(mask, j) ? slope.of_positives(x) : found;
      return where ? (flags_at(where, j) ? found : VF{}) : found;
    };
    // A whole vector may run over into the next rows, which are written later, but not past ours.
    const int64_t room = (last_ - row) * n_;
    int64_t j = 0;
    for (; j < n_ && j + kLanes <= room; j += kLanes) {
      store(to + j, gradient(T::load_floats(scores + j), j));
    }
    if (j < n_) {
      Raw padded[kLanes] = {};
      std::memcpy(padded, scores + j, (n_ - j) * sizeof(Raw));
      const VF found = gradient(T::load_floats(padded), j);
      std::memcpy(to + j, &found, (n_ - j) * sizeof(F));
    }
    if (mask) return;
    const int32_t* labels = row_of<int32_t>(task_.labels, row);
    for (int64_t i = 0; i < task_.labels.width; ++i) {
      const auto id = load<int32_t>(labels + i);
      if (id < 0 || id >= n_ || (where && !where[id])) continue;
      store<F>(to + id, slope.of_positives(P::floats(T::load_one(scores + id)))[0]);
    }
  }

  const Task task_;  // A copy, which the compiler need not reload after each store.
  const int64_t n_, last_;
};

}  // namespace
}  // namespace mep
