// Rows of at most kAcrossLimit entries: transposed, so that each lane solves a row of its own.
#pragma once

#include "bundle.h"

namespace mep {
namespace {

// A bundle of narrow rows, held by columns.
template <class T>
class Columns {
  using P = typename T::Work;
  using I = typename P::I;
  using VF = typename P::VF;
  using VI = typename P::VI;
  using VU = typename P::VU;
  using Raw = typename T::Raw;
  static constexpr int kLanes = P::kLanes;
  static constexpr int kWord = 8 * sizeof(I);  // The columns whose marks a lane can hold.
  static constexpr int kWords = kAcrossLimit / kWord;
  static constexpr int kLeastAhead = 512;  // Entries.

 public:
  Bundle<T> bundle;

  Columns(const Task& task, int64_t last)
      : bundle(task), task_(task), n_(int(task.classes)), last_(last) {}

  MEP_INLINE Entries<P> entries() { return {x_, negative_, task_.losses ? u_ : (VI*)x_, n_}; }

  // Takes a vector of rows, or as many as are left, which may be none.
  MEP_INLINE void read(int64_t first) {
    bundle.move_to(first, min<int64_t>(kLanes, last_ - first));
    // Whole vectors run over the end of a row into the next ones. At the end of our span that
    // would touch memory that is not ours, so there they go through a padded copy.
    is_padded_ = (last_ - first - kLanes) * n_ < kLanes;
    if (is_padded_) {
      std::memset(padded_scores_, 0, sizeof(Raw) * kLanes * (n_ + 1));
      std::memcpy(padded_scores_, bundle.scores(0), sizeof(Raw) * bundle.size * n_);
    }
    read_marks();
    read_scores();
  }

  MEP_INLINE void judge() {
    find_extremes();
    bundle.judge();
  }

  MEP_INLINE void write() {
    clamp_into(is_padded_ ? padded_targets_ : bundle.targets(0));
    if (is_padded_) std::memcpy(bundle.targets(0), padded_targets_, sizeof(Raw) * bundle.size * n_);
    if (!any(bundle.invalid)) return;
    for (int r = 0; r < bundle.size; ++r) {
      if (bundle.invalid[r]) bundle.spoil(r);
    }
  }

 private:
  MEP_INLINE const Raw* scores() const { return is_padded_ ? padded_scores_ : bundle.scores(0); }

  MEP_INLINE static I pack(const Operand& flags, int64_t row, int first) {
    const uint8_t* from = row_of<uint8_t>(flags, row) + first;
    const auto left = static_cast<const uint8_t*>(flags.data) + flags.rows * flags.width - from;
    if (left >= 64) return I(pack_bytes<kWord>(from));
    uint8_t padded[64] = {};
    std::memcpy(padded, from, left);
    return I(pack_bytes<kWord>(padded));
  }

  // Each row's word of flags from column `first` on.
  MEP_INLINE VI pack(const Operand& flags, int first) const {
    // The usual case has no test in its loop: flags for each row, and room to read past their end.
    if (flags.repeat == 1 && (flags.rows - bundle.first - kLanes) * n_ >= 64) {
      const uint8_t* from = row_of<uint8_t>(flags, bundle.first) + first;
      VI words{};
      MEP_UNROLL for (int r = 0; r < kLanes; ++r) words[r] = I(~pack_bytes<kWord>(from + r * n_));
      return ~words;
    }
    I words[kLanes] = {};
    for (int r = 0; r < bundle.size; ++r) words[r] = pack(flags, bundle.first + r, first);
    return load<VI>(words);
  }

  MEP_INLINE VI pack_labels(int first) {
    I each[kLanes] = {};
    for (int r = 0; r < bundle.size; ++r) {
      const int32_t* labels = row_of<int32_t>(task_.labels, bundle.first + r);
      for (int64_t i = 0; i < task_.labels.width; ++i) {
        const auto id = load<int32_t>(labels + i);
        if (id >= n_) bundle.bad_label[r] = -1;
        each[r] |= I(uint64_t{(id & -kWord) == first} << (id & (kWord - 1)));
      }
    }
    return load<VI>(each);
  }

  MEP_APART void read_marks() {
    bundle.has_negative = VI{};
    for (int w = 0, first = 0; first < n_; ++w, first += kWord) {
      VI live = P::ints(I(~uint64_t{0} >> (64 - min(kWord, n_ - first))));
      if (task_.where.data) live &= pack(task_.where, first);
      const VI marked = task_.mask.data ? pack(task_.mask, first) : pack_labels(first);
      positive_bits_[w] = live & marked;
      negative_bits_[w] = live & ~marked;
      bundle.has_negative |= negative_bits_[w] != 0;
    }
  }

  // The processor cannot foresee reads that go down columns. So with each square of this bundle,
  // as many entries of a later one are asked for.
  MEP_INLINE void fetch_ahead(int64_t at) const {
    const auto ask = [](const void* array, int64_t offset) __attribute__((always_inline)) {
      if (array) __builtin_prefetch((const void*)(uintptr_t(array) + offset));
    };
    MEP_UNROLL for (size_t line = 0; line < kLanes * kLanes * sizeof(Raw); line += 64) {
      ask(task_.scores, at * sizeof(Raw) + line);
      ask(task_.targets, at * sizeof(Raw) + line);
    }
    MEP_UNROLL for (int line = 0; line < kLanes * kLanes; line += 64) {
      ask(task_.mask.data, at + line);
    }
  }

  MEP_APART void read_scores() {
    const Raw* scores = this->scores();
    const int64_t n = n_, ahead = bundle.first * n + max<int64_t>(2 * kLanes * n, kLeastAhead);
    for (int64_t j = 0; j < n; j += kLanes) {
      fetch_ahead(ahead + j * kLanes);
      VF square[kLanes];
      MEP_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = T::load_floats(scores + r * n + j);
      transpose(square);
      MEP_UNROLL for (int c = 0; c < kLanes; ++c) x_[j + c] = square[c];
    }
  }

  // Calls action(j, whether column j's bit is set in each row).
  template <class Action>
  MEP_INLINE void each_column(const VI* words, Action action) const {
    for (int first = 0, n = n_; first < n; first += kWord) {
      const int size = min(kWord, n - first);
      VU bits = (VU)*words++ << (kWord - size);
      MEP_PAIRS for (int64_t j = first + size - 1; j >= first; --j, bits += bits) {
        action(j, (VI)bits < 0);
      }
    }
  }

  MEP_APART void find_extremes() {
    const VF inf = P::floats(P::kInf);
    if (task_.where.data) {
      VI live[kWords];
      for (int w = 0; w < kWords; ++w) live[w] = positive_bits_[w] | negative_bits_[w];
      each_column(live, [&](int64_t j, VI is_live) { x_[j] = is_live ? x_[j] : -inf; });
    }
    VF lowest = inf, highest = -inf;
    VI positives{}, has_nan{};
    each_column(positive_bits_, [&](int64_t j, VI positive) {
      const VF x = x_[j];
      const VI negative = ~positive;
      // A mask's ones make a NaN, which `min` and `max` pass over.
      lowest = min((VF)((VI)x | negative), lowest);
      highest = max((VF)((VI)x | positive), highest);
      positives -= positive;
      has_nan |= x != x;
      negative_[j] = negative;
    });
    bundle.lowest = lowest;
    bundle.highest = highest;
    bundle.positives = positives;
    bundle.has_nan = has_nan;
  }

  MEP_APART void clamp_into(Raw* targets) const {
    const Raw* scores = this->scores();
    const int64_t n = n_;
    for (int r = 0, size = bundle.size; r < size; ++r, scores += n, targets += n) {
      const Clamp<T> clamp(bundle, r);
      for (int64_t w = 0, first = 0; first < n; ++w, first += kWord) {
        const I positive = positive_bits_[w][r], negative = negative_bits_[w][r];
        MEP_UNROLL for (int j = 0; j < kWord; j += kLanes) {
          if (first + j >= n) break;
          clamp(scores + first + j, targets + first + j, positive, negative, j);
        }
      }
    }
  }

  const Task task_;  // A copy, which the compiler need not reload after each store.
  const int n_;
  const int64_t last_;
  bool is_padded_ = false;
  VI positive_bits_[kWords] = {}, negative_bits_[kWords] = {};  // A row to a lane.
  VF x_[kAcrossLimit];
  VI negative_[kAcrossLimit], u_[kAcrossLimit];
  Raw padded_scores_[kLanes * (kAcrossLimit + 1)], padded_targets_[kLanes * (kAcrossLimit + 1)];
};

// Newton's method is a chain of steps that each wait for the last. So two bundles take turns, and
// the processor works on one while the other waits.
template <class T, class VF>
MEP_APART void find_levels_l2(Columns<T>* pair, VF* levels) {
  Newton<kAcross, typename T::Work> a(pair[0].bundle, pair[0].entries());
  Newton<kAcross, typename T::Work> b(pair[1].bundle, pair[1].entries());
  for (int round = 0; int{a.step(round)} | b.step(round);) ++round;  // `||` would skip b.
  levels[0] = a.level();
  levels[1] = b.level();
}

template <class T>
void project_narrow_rows(const Task& task, int64_t first, int64_t last) {
  using P = typename T::Work;
  Columns<T> pair[] = {{task, last}, {task, last}};
  for (; first < last; first += 2 * P::kLanes) {
    pair[0].read(first);
    pair[1].read(min(first + P::kLanes, last));
    for (Columns<T>& each : pair) each.judge();
    if (any(pair[0].bundle.open | pair[1].bundle.open)) {
      typename P::VF levels[2];
      if (task.norm == Norm::kL2) {
        find_levels_l2(pair, levels);
      } else {
        levels[0] = solve_l1<kAcross>(pair[0].bundle, pair[0].entries());
        levels[1] = solve_l1<kAcross>(pair[1].bundle, pair[1].entries());
      }
      for (int i = 0; i < 2; ++i) {
        Bundle<T>& bundle = pair[i].bundle;
        bundle.solved =
            solved_at<kAcross>(levels[i], task.norm, task.losses, bundle, pair[i].entries());
      }
    }
    for (Columns<T>& each : pair) each.bundle.finish();
    if (!task.targets) continue;
    for (Columns<T>& each : pair) each.write();
  }
}

}  // namespace
}  // namespace mep
