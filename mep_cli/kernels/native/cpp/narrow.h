// Rows of at most kAcrossLimit entries: transposed, so that each lane solves a row of its own.
#pragma once

#include "bundle.h"

namespace mep {
namespace {

template <class T>
class NarrowRows {
  using P = typename T::Work;
  using VF = typename P::VF;
  using VI = typename P::VI;
  using Raw = typename T::Raw;
  static constexpr int kLanes = P::kLanes;
  static constexpr int kWords = kAcrossLimit / 64;
  static constexpr int kLeastAhead = 512;  // Entries.

 public:
  NarrowRows(const Task& task, int64_t last) : task_(task), n_(int(task.classes)), last_(last) {}

  void project(int64_t first) {
    for (Bundle<T> bundle(task_); first < last_; first += kLanes) {
      bundle.move_to(first, min<int64_t>(kLanes, last_ - first));
      // Whole vectors run over the end of a row into the next ones. At the end of our span that
      // would touch memory that is not ours, so there they go through a padded copy.
      const bool at_end = (last_ - first - kLanes) * n_ < kLanes;
      const Raw* scores = bundle.scores(0);
      const size_t bytes = sizeof(Raw) * bundle.size * n_;
      if (at_end) {
        std::memset(padded_scores_, 0, sizeof(Raw) * kLanes * (n_ + 1));
        scores = static_cast<Raw*>(std::memcpy(padded_scores_, scores, bytes));
      }
      read_marks(bundle);
      read_columns(bundle, scores);
      bundle.judge();
      if (any(bundle.open)) {
        const Entries<P> entries{x_, negative_, task_.losses ? u_ : (VI*)x_, n_};
        bundle.solved = solve<kAcross>(task_.norm, task_.losses, bundle, entries);
      }
      bundle.finish();
      if (!task_.targets) continue;
      write(bundle, scores, at_end ? padded_targets_ : bundle.targets(0));
      if (at_end) std::memcpy(bundle.targets(0), padded_targets_, bytes);
      if (!any(bundle.invalid)) continue;
      for (int r = 0; r < bundle.size; ++r) {
        if (bundle.invalid[r]) bundle.spoil(r);
      }
    }
  }

 private:
  MEP_INLINE static uint64_t pack(const Operand& flags, int64_t row, int word) {
    const uint8_t* from = row_of<uint8_t>(flags, row) + 64 * word;
    const auto left = static_cast<const uint8_t*>(flags.data) + flags.rows * flags.width - from;
    if (left >= 64) return pack_bytes(from);
    uint8_t padded[64] = {};
    std::memcpy(padded, from, left);
    return pack_bytes(padded);
  }

  // The usual case, with no test in the loop: a mask for each row, and room to read past its end.
  MEP_INLINE bool read_plain_mask(const Bundle<T>& bundle) {
    const Operand& mask = task_.mask;
    if (!mask.data || task_.where.data || mask.repeat != 1) return false;
    if ((mask.rows - bundle.first - kLanes) * n_ < 64) return false;
    const uint8_t* rows = row_of<uint8_t>(mask, bundle.first);
    for (int w = 0; 64 * w < n_; ++w) {
      const uint64_t inside = ~uint64_t{0} >> max(0, 64 * (w + 1) - n_);
      MEP_UNROLL for (int r = 0; r < kLanes; ++r) {
        const uint64_t marked = pack_bytes(rows + r * n_ + 64 * w);
        positive_bits_[w][r] = inside & marked;
        negative_bits_[w][r] = inside & ~marked;
      }
    }
    return true;
  }

  MEP_INLINE void read_marks(Bundle<T>& bundle) {
    if (read_plain_mask(bundle)) return;
    for (int w = 0; 64 * w < n_; ++w) {
      const uint64_t inside = ~uint64_t{0} >> max(0, 64 * (w + 1) - n_);
      for (int r = 0; r < bundle.size; ++r) {
        const int64_t row = bundle.first + r;
        uint64_t marked = 0;
        if (task_.mask.data) {
          marked = pack(task_.mask, row, w);
        } else {
          const int32_t* labels = row_of<int32_t>(task_.labels, row);
          for (int64_t i = 0; i < task_.labels.width; ++i) {
            const auto id = load<int32_t>(labels + i);
            if (id >= n_) bundle.bad_label[r] = -1;
            marked |= uint64_t{id >> 6 == w} << (id & 63);
          }
        }
        const uint64_t live = task_.where.data ? inside & pack(task_.where, row, w) : inside;
        positive_bits_[w][r] = live & marked;
        negative_bits_[w][r] = live & ~marked;
      }
    }
  }

  // Each row's bits from column j on, a row to a lane.
  MEP_INLINE static VI bits_from(const uint64_t (*words)[kLanes], int j) {
    using Words = typename VectorOf<uint64_t, 8 * kLanes>::type;
    return __builtin_convertvector(load<Words>(words[j / 64]) >> (j % 64), VI);
  }

  // The processor cannot foresee reads that go down columns. So with each square of this bundle,
  // as many entries of a later one are asked for.
  MEP_INLINE void fetch_ahead(const Bundle<T>& bundle, int j) const {
    const int64_t at = bundle.first * n_ + max(kLanes * n_, kLeastAhead) + j * kLanes;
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

  MEP_INLINE void read_columns(Bundle<T>& bundle, const Raw* scores) {
    const VF inf = P::floats(P::kInf);
    VF lowest = inf, highest = -inf;
    VI positives{}, has_negative{}, has_nan{};
    for (int j = 0; j < n_; j += kLanes) {
      fetch_ahead(bundle, j);
      VF square[kLanes];
      MEP_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = T::load_floats(scores + r * n_ + j);
      transpose(square);
      const VI positive_bits = bits_from(positive_bits_, j);
      const VI negative_bits = bits_from(negative_bits_, j);
      MEP_UNROLL for (int c = 0; c < kLanes; ++c) {
        if (j + c >= n_) break;
        const VI positive = (positive_bits << (P::kSignBit - c)) < 0;
        const VI negative = (negative_bits << (P::kSignBit - c)) < 0;
        const VF x = positive | negative ? square[c] : -inf;
        lowest = min(lowest, positive ? x : inf);
        highest = max(highest, positive ? -inf : x);
        positives -= positive;
        has_negative |= negative;
        has_nan |= x != x;
        x_[j + c] = x;
        negative_[j + c] = ~positive;
      }
    }
    bundle.lowest = lowest;
    bundle.highest = highest;
    bundle.positives = positives;
    bundle.has_negative = has_negative;
    bundle.has_nan = has_nan;
  }

  MEP_INLINE void write(const Bundle<T>& bundle, const Raw* scores, Raw* targets) const {
    const int n = n_;
    for (int r = 0; r < bundle.size; ++r, scores += n, targets += n) {
      const Clamp<T> clamp(bundle, r);
      for (unsigned j = 0; j < unsigned(n); j += kLanes) {
        clamp(scores + j, targets + j, positive_bits_[j / 64][r] >> (j % 64),
              negative_bits_[j / 64][r] >> (j % 64));
      }
    }
  }

  const Task task_;  // A copy, which the compiler need not reload after each store.
  const int n_;
  const int64_t last_;
  uint64_t positive_bits_[kWords][kLanes] = {}, negative_bits_[kWords][kLanes] = {};
  VF x_[kAcrossLimit];
  VI negative_[kAcrossLimit], u_[kAcrossLimit];
  Raw padded_scores_[kLanes * (kAcrossLimit + 1)], padded_targets_[kLanes * (kAcrossLimit + 1)];
};

}  // namespace
}  // namespace mep
