// What a thread remembers of its share of a row, so that it seldom has to read it again.
//
// The share is cut into four segments. Of each it keeps the two highest negatives and the two
// lowest positives. Few entries of a row move, as a rule, so the second of a pair seldom does; and
// while it does not, nothing that was forgotten does either.
#pragma once

#include "share.h"

namespace mep::gpu {

// The two largest of some values, and the column of the first.
template <class F>
struct Leaders {
  F first = -Limits<F>::kInf, second = -Limits<F>::kInf;
  int column = 0;

  MEP_DEVICE void add(F value, int its_column) {
    column = value > first ? its_column : column;
    second = fmax(second, fmin(first, value));
    first = fmax(first, value);
  }
};

template <class F>
struct Extremes {
  enum { kHasPositive = 1, kHasNegative = 2, kHasNan = 4 };

  F lowest;   // The least positive.
  F highest;  // The greatest negative.
  int flags;

  MEP_DEVICE Extremes join(const Extremes& other) const {
    return {fmin(lowest, other.lowest), fmax(highest, other.highest), flags | other.flags};
  }
};

template <class T>
class Summary {
  using F = typename T::F;
  using Raw = typename T::Raw;
  static constexpr int kSegments = 4;  // Quad i belongs to segment i % 4.
  static constexpr F kInf = Limits<F>::kInf;

 public:
  MEP_DEVICE explicit Summary(const Share<T>& share) : share_(share) {}

  // Reads the share once, and copies it to `targets` unless that is null.
  MEP_DEVICE Extremes<F> scan(Raw* targets) {
    uint32_t any_positives = 0, any_negatives = 0;
    bool has_nan = false;
    const auto add = [&](Leaders<F>& leaders, const Quad<T>& quad, Four<uint8_t> side, F sign) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const F value = side[i] ? sign * T::widen(quad.raw[i]) : -kInf;
        has_nan |= value != value;
        leaders.add(value, quad.column + i);
      }
    };
    for (int start = 0; start < share_.quads; start += kSegments) {
      Quad<T> quads[kSegments];  // All are asked for before any is used, to keep the memory busy.
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        if (start + s < share_.quads) quads[s] = share_.read(start + s);
      }
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        if (start + s >= share_.quads) break;
        const Quad<T>& quad = quads[s];
        if (targets) share_.write(targets, quad.column, quad.raw);
        const Four<uint8_t> positives = quad.positives(), negatives = quad.negatives();
        add(negatives_[s], quad, negatives, 1);
        if (positives.words[0]) add(positives_[s], quad, positives, -1);
        any_positives |= positives.words[0];
        any_negatives |= negatives.words[0];
      }
    }

    using E = Extremes<F>;
    E found{kInf, -kInf, has_nan ? E::kHasNan : 0};
    found.flags |= (any_positives ? E::kHasPositive : 0) | (any_negatives ? E::kHasNegative : 0);
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      Leaders<F>&high = negatives_[s], &low = positives_[s];
      high = {flush(high.first), flush(high.second), high.column};
      low = {flush(-low.first), flush(-low.second), low.column};
      found = found.join({low.first, high.first, 0});
    }
    return found;
  }

  // Calls take(x, is_positive) on each segment's highest negative and lowest positive. One that it
  // lacks is a negative of -inf or a positive of +inf.
  template <class Take>
  MEP_DEVICE void each_leader(Take take) const {
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      take(negatives_[s].first, false);
      take(positives_[s].first, true);
    }
  }

  // Likewise on every entry that matters(x, is_positive), and on the next of each side. If a
  // negative matters, all higher ones must; and if a positive does, all lower ones.
  template <class Matters, class Take>
  MEP_DEVICE void each_that(Matters matters, Take take) const {
    const unsigned crowded = crowded_segments(matters);
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      if (crowded >> s & 1) continue;
      take(negatives_[s].first, false);
      take(negatives_[s].second, false);
      take(positives_[s].first, true);
      take(positives_[s].second, true);
    }
    read_again(crowded, [&](const Quad<T>& quad) {
      const Four<uint8_t> positives = quad.positives();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        take(quad.live[i] ? flush(T::widen(quad.raw[i])) : -kInf, positives[i] != 0);
      }
    });
  }

  // Moves the entries that have to in the copy that `scan` made.
  MEP_DEVICE void clamp(Raw* targets, F floor, F ceiling) const {
    const auto moves = [&](F x, bool is_positive) { return is_positive ? x < floor : x > ceiling; };
    const Raw raw_floor = T::to_raw(floor), raw_ceiling = T::to_raw(ceiling);
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      if (moves(negatives_[s].first, false)) targets[negatives_[s].column] = raw_ceiling;
      if (moves(positives_[s].first, true)) targets[positives_[s].column] = raw_floor;
    }
    read_again(crowded_segments(moves), [&](Quad<T> quad) {
      const Four<uint8_t> positives = quad.positives();
      bool has_changed = false;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!quad.live[i] || !moves(flush(T::widen(quad.raw[i])), positives[i])) continue;
        quad.raw.set(i, positives[i] ? raw_floor : raw_ceiling);
        has_changed = true;
      }
      if (has_changed) share_.write(targets, quad.column, quad.raw);
    });
  }

  // Writes NaN over the entries that take part.
  MEP_DEVICE void spoil(Raw* targets) const {
    read_again((1 << kSegments) - 1, [&](const Quad<T>& quad) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (quad.live[i]) targets[quad.column + i] = T::kNan;
      }
    });
  }

 private:
  // A bit for each segment in which a forgotten entry may matter.
  template <class Matters>
  MEP_DEVICE unsigned crowded_segments(Matters matters) const {
    unsigned crowded = 0;
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      crowded |= (matters(negatives_[s].second, false) | matters(positives_[s].second, true)) << s;
    }
    return crowded;
  }

  template <class Take>
  MEP_DEVICE void read_again(unsigned segments, Take take) const {
    for (; segments; segments &= segments - 1) {
#pragma unroll 1
      for (int i = __ffs(segments) - 1; i < share_.quads; i += kSegments) take(share_.read(i));
    }
  }

  const Share<T>& share_;
  // During the scan, the positives are negated, so that the leaders are the lowest.
  Leaders<F> negatives_[kSegments], positives_[kSegments];
};

}  // namespace mep::gpu
