// Rows of more than kAcrossLimit entries, of which only a few usually move.
//
// One pass copies the row and notes the maxima of its segments. The positives and a few of those
// maxima make a small problem whose level is a lower bound on the row's. Only negatives above that
// bound can move, so they are listed, solved with the positives, and patched in the copy. A row
// with too many positives or candidates is solved and written whole, which gives the same bits.
#pragma once

#include <cstdlib>

#include "segments.h"

namespace mep {
namespace {

template <class T>
class WideRows {
  using P = typename T::Work;
  using F = typename P::F;
  using VF = typename P::VF;
  using VI = typename P::VI;
  using Raw = typename T::Raw;
  static constexpr int kLanes = P::kLanes;
  // Up to this width a vector of rows stays in cache, and their small problems are solved at once.
  static constexpr int64_t kBundledWidth = 4096;

 public:
  WideRows(const Task& task, int64_t last)
      : task_(task),
        last_(last),
        bundle_size_(task.classes <= kBundledWidth ? kLanes : 1),
        segments_((task.classes + 63) / 64),
        room_(64 * max<int64_t>(1, segments_ / 8)),
        stride_(2 * room_ + 80) {
    const size_t bytes = lay_out(nullptr);
    memory_ = static_cast<char*>(std::aligned_alloc(64, bytes));
    if (memory_) lay_out(memory_);
  }
  WideRows(const WideRows&) = delete;
  ~WideRows() { std::free(memory_); }

  bool has_memory() const { return memory_ != nullptr; }

  void project(int64_t first) {
    for (Bundle<T> bundle(task_); first < last_; first += bundle_size_) {
      bundle.move_to(first, min<int64_t>(bundle_size_, last_ - first));
      for (int r = 0; r < bundle.size; ++r) {
        bundle.bad_label[r] = rows_[r].mark(task_, first + r) ? 0 : -1;
        const int64_t positives = rows_[r].count_positives();
        bundle.positives[r] = typename P::I(positives);
        const bool is_few = positives < room_ / 2;
        if (task_.targets && is_few) {
          rows_[r].template scan<true>(bundle, r, places(r));
        } else {
          rows_[r].template scan<false>(bundle, r, is_few ? places(r) : nullptr);
        }
      }
      bundle.judge();
      const VI crowded = bundle.positives >= typename P::I(room_ / 2);
      const VI present = P::lane_numbers() < bundle.size;
      VI listed = bundle.open & ~crowded;
      if (any(listed)) {
        raise_bounds(bundle, listed);
        list_candidates(bundle, listed);
        bundle.solved = solve_lists(bundle, listed, task_.losses);
      }
      each(bundle.open & ~listed, [&](int r) { bundle.solved.take(r, solve_whole(bundle, r)); });
      bundle.finish();
      if (!task_.targets) continue;
      each(bundle.open & listed, [&](int r) { patch(bundle, r); });
      each((bundle.open & ~listed) | (crowded & present), [&](int r) {
        rows_[r].write(Clamp<T>(bundle, r), bundle.scores(r), bundle.targets(r));
      });
      each(bundle.invalid & present, [&](int r) { bundle.spoil(r); });
    }
  }

 private:
  template <class Action>
  static MEP_INLINE void each(VI rows, Action action) {
    for (uint64_t bits = to_bits(rows); bits; bits &= bits - 1) action(__builtin_ctzll(bits));
  }

  // Points the scratch arrays into `memory` and returns their total size.
  size_t lay_out(char* memory) {
    size_t used = 0;
    const auto take = [&](auto*& array, int64_t count) {
      if (memory) array = reinterpret_cast<decltype(+array)>(memory + used);
      used += (count * sizeof *array + 63) / 64 * 64;
    };
    for (int r = 0; r < bundle_size_; ++r) {
      rows_[r].n = task_.classes;
      rows_[r].count = segments_;
      take(rows_[r].positive, segments_);
      take(rows_[r].negative, segments_);
      take(rows_[r].tops, segments_);
    }
    take(hits_, segments_);
    take(places_, bundle_size_ * stride_);
    take(values_, bundle_size_ * stride_);
    const int64_t vectors = max<int64_t>(segments_ * 64 / kLanes, kAcrossLimit);
    take(x_, vectors);
    take(negative_, vectors);
    if (task_.losses) {
      take(u_, vectors);
    } else {
      u_ = reinterpret_cast<VI*>(x_);
    }
    return used;
  }

  // A row's list starts with its positives.
  MEP_INLINE int32_t* places(int r) const { return places_ + r * stride_; }
  MEP_INLINE F* values(int r) const { return values_ + r * stride_; }

  MEP_INLINE void fetch(const Bundle<T>& bundle, int r, int64_t first, int64_t last) const {
    const Raw* scores = bundle.scores(r);
    const int32_t* from = places(r);
    F* to = values(r);
    for (int64_t i = first; i < last; ++i) to[i] = T::load_one(scores + from[i]);
  }

  // Memory is idle while the lists are solved, so start on the next bundle.
  MEP_INLINE void warm_next(const Bundle<T>& bundle, int r, int half) const {
    constexpr int kLines = 16;
    const auto from = uintptr_t(bundle.scores(r)) + bundle.size * task_.classes * sizeof(Raw);
    MEP_UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch((const void*)(from + 64 * (half * kLines + line)), 0, 2);
    }
  }

  // Leaving negatives out can only lower the level, so any few of them give a bound.
  MEP_INLINE void raise_bounds(Bundle<T>& bundle, VI listed) {
    each(listed, [&](int r) {
      const int64_t k = bundle.positives[r], segments = segments_;
      fetch(bundle, r, 0, k);
      const int64_t wanted = 12 + 4 * k + segments / 4;
      const int64_t groups = min(min(wanted, room_) / kLanes + (wanted < kLanes), segments);
      const VF* tops = rows_[r].tops;
      for (int64_t g = 0; g < groups; ++g) {
        VF top = tops[g];
        for (int64_t b = g + groups; b < segments; b += groups) top = max(top, tops[b]);
        store(values(r) + k + g * kLanes, top);
      }
      sizes_[r] = typename P::I(k + groups * kLanes);
      warm_next(bundle, r, 0);
    });
    bundle.bound = listed ? solve_lists(bundle, listed, false).level : bundle.bound;
  }

  // Takes the rows with too many candidates off `listed`.
  MEP_INLINE void list_candidates(const Bundle<T>& bundle, VI& listed) {
    // A bound that overflowed is still a bound at the largest float.
    const VF largest = (VF)((VI)P::floats(P::kInf) - 1);
    VF threshold = -add_up<P>(-min(bundle.bound, largest), bundle.margin);
    if (task_.norm == Norm::kL2 || task_.losses) {
      // A negative just below the threshold may still count: on the grid, or as a tie.
      const VF size = max(max(bundle.lowest, -bundle.lowest), max(bundle.highest, -bundle.highest));
      const VF slack = max(size, bundle.margin) / F(P::kSmallestNormal / 8);
      threshold -= max(slack, (VF)P::ints(4 * P::kSmallestNormal));
    }
    each(listed, [&](int r) {
      const int64_t k = bundle.positives[r];
      const int64_t size =
          rows_[r].list_above(bundle.scores(r), threshold[r], hits_, places(r), k, room_);
      sizes_[r] = typename P::I(size);
      warm_next(bundle, r, 1);
      if (size > room_) {
        listed[r] = 0;
      } else {
        fetch(bundle, r, k, size);
      }
    });
  }

  static MEP_INLINE Extremes<P> one_row(const Bundle<T>& bundle, int r) {
    return {P::floats(bundle.lowest[r]), P::floats(bundle.highest[r]), P::floats(bundle.margin[r]),
            P::floats(bundle.bound[r]),  P::ints(bundle.positives[r]), P::ints(-1)};
  }

  Solved<P> solve_lists(const Bundle<T>& bundle, VI listed, bool with_loss) {
    const VF nothing = P::floats(-P::kInf);
    const VI sizes = sizes_ & listed;
    const int64_t longest = reduce_max(sizes)[0];
    if (bundle_size_ > 1 && longest <= kAcrossLimit) {
      for (int j = 0; j < longest; j += kLanes) {
        VF square[kLanes];
        MEP_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load<VF>(values(r) + j);
        transpose(square);
        MEP_UNROLL for (int c = 0; c < kLanes; ++c) {
          x_[j + c] = sizes > j + c ? square[c] : nothing;
          negative_[j + c] = bundle.positives <= j + c;
        }
      }
      Extremes<P> rows = bundle;
      rows.open = listed;
      return solve<kAcross>(task_.norm, with_loss, rows, Entries<P>{x_, negative_, u_, longest});
    }
    Solved<P> solved{};
    each(listed, [&](int r) {
      const int64_t vectors = (sizes[r] + kLanes - 1) / kLanes;
      for (int64_t j = 0; j < vectors; ++j) {
        const VI index = P::lane_numbers() + typename P::I(j * kLanes);
        x_[j] = index < sizes[r] ? load<VF>(values(r) + j * kLanes) : nothing;
        negative_[j] = index >= bundle.positives[r];
      }
      solved.take(r, solve_along(bundle, r, vectors, with_loss));
    });
    return solved;
  }

  Solved<P> solve_whole(const Bundle<T>& bundle, int r) {
    rows_[r].spread(bundle.scores(r), x_, negative_);
    return solve_along(bundle, r, segments_ * 64 / kLanes, task_.losses);
  }

  Solved<P> solve_along(const Bundle<T>& bundle, int r, int64_t vectors, bool with_loss) {
    const Entries<P> entries{x_, negative_, u_, vectors};
    return solve<kAlong>(task_.norm, with_loss, one_row(bundle, r), entries);
  }

  MEP_INLINE void patch(const Bundle<T>& bundle, int r) const {
    const Clamp<T> clamp(bundle, r);
    const int32_t* place = places(r);
    const F* value = values(r);
    Raw* targets = bundle.targets(r);
    Raw unused;  // Storing somewhere either way avoids a branch that cannot be predicted.
    const int64_t k = bundle.positives[r], size = sizes_[r];
    for (int64_t i = 0; i < k; ++i) {
      store(choose(value[i] < clamp.floor[0], targets + place[i], &unused),
            Raw(clamp.raw_floor[0]));
    }
    for (int64_t i = k; i < size; ++i) {
      store(choose(value[i] > clamp.ceiling[0], targets + place[i], &unused),
            Raw(clamp.raw_ceiling[0]));
    }
  }

  static MEP_INLINE Raw* choose(bool first, Raw* a, Raw* b) {
    Raw* const both[] = {b, a};
    return both[first];
  }

  const Task& task_;
  const int64_t last_;
  const int bundle_size_;
  const int64_t segments_;
  const int64_t room_;    // The longest list that is worth keeping.
  const int64_t stride_;  // Lists overrun `room_` before they are given up.
  char* memory_;
  Segments<T> rows_[kLanes];
  int32_t *hits_, *places_;
  F* values_;
  VF* x_ = nullptr;
  VI *negative_, *u_;
  VI sizes_{};
};

}  // namespace
}  // namespace mep
