// Rows of more than kAcrossLimit entries, of which only a few usually move.
//
// One pass copies the row and notes the maxima of its blocks. The positives and a few of those
// maxima make a small problem whose level is a lower bound on the row's. Only negatives above that
// bound can move, so they are listed, solved with the positives, and patched in the copy. A row
// with too many positives or candidates is solved and written whole, which gives the same bits.
#pragma once

#include <cstdlib>

#include "blocks.h"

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
  static constexpr int64_t kBatchedWidth = 4096;

 public:
  WideRows(const Task& task, int64_t last)
      : task_(task),
        last_(last),
        batch_size_(task.classes <= kBatchedWidth ? kLanes : 1),
        blocks_((task.classes + 63) / 64),
        room_(64 * max<int64_t>(1, blocks_ / 8)),
        stride_(2 * room_ + 80) {
    const size_t bytes = lay_out(nullptr);
    memory_ = static_cast<char*>(std::aligned_alloc(64, bytes));
    if (memory_) lay_out(memory_);
  }
  WideRows(const WideRows&) = delete;
  ~WideRows() { std::free(memory_); }

  bool has_memory() const { return memory_ != nullptr; }

  void project(int64_t first) {
    for (Batch<T> batch(task_); first < last_; first += batch_size_) {
      batch.move_to(first, min<int64_t>(batch_size_, last_ - first));
      for (int r = 0; r < batch.size; ++r) {
        batch.bad_label[r] = rows_[r].mark(task_, first + r) ? 0 : -1;
        if (task_.targets) {
          rows_[r].template scan<true>(batch, r, places(r), room_ / 2);
        } else {
          rows_[r].template scan<false>(batch, r, places(r), room_ / 2);
        }
      }
      batch.judge();
      VI listed = batch.open & (batch.positives < typename P::I(room_ / 2));
      if (any(listed)) {
        raise_bounds(batch, listed);
        list_candidates(batch, listed);
        batch.solved = solve_lists(batch, listed, task_.losses);
      }
      each(batch.open & ~listed, [&](int r) { batch.solved.take(r, solve_whole(batch, r)); });
      batch.finish();
      if (!task_.targets) continue;
      each(batch.open & listed, [&](int r) { patch(batch, r); });
      each(batch.open & ~listed,
           [&](int r) { rows_[r].write(Clamp<T>(batch, r), batch.scores(r), batch.targets(r)); });
      each(batch.invalid & (P::lane_numbers() < batch.size), [&](int r) { batch.spoil(r); });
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
    for (int r = 0; r < batch_size_; ++r) {
      rows_[r].n = task_.classes;
      rows_[r].count = blocks_;
      take(rows_[r].positive, blocks_);
      take(rows_[r].negative, blocks_);
      take(rows_[r].tops, blocks_);
    }
    take(hits_, blocks_);
    take(places_, batch_size_ * stride_);
    take(values_, batch_size_ * stride_);
    const int64_t vectors = max<int64_t>(blocks_ * 64 / kLanes, kAcrossLimit);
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

  MEP_INLINE void fetch(const Batch<T>& batch, int r, int64_t first, int64_t last) const {
    const Raw* scores = batch.scores(r);
    const int32_t* from = places(r);
    F* to = values(r);
    for (int64_t i = first; i < last; ++i) to[i] = T::load_one(scores + from[i]);
  }

  // Memory is idle while the lists are solved, so start on the next batch.
  MEP_INLINE void warm_next(const Batch<T>& batch, int r, int half) const {
    constexpr int kLines = 16;
    const auto from = uintptr_t(batch.scores(r)) + batch.size * task_.classes * sizeof(Raw);
    MEP_UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch((const void*)(from + 64 * (half * kLines + line)), 0, 2);
    }
  }

  // Leaving negatives out can only lower the level, so any few of them give a bound.
  MEP_INLINE void raise_bounds(Batch<T>& batch, VI listed) {
    each(listed, [&](int r) {
      const int64_t k = batch.positives[r], blocks = blocks_;
      fetch(batch, r, 0, k);
      const int64_t wanted = 12 + 4 * k + blocks / 4;
      const int64_t groups = min(min(wanted, room_) / kLanes + (wanted < kLanes), blocks);
      const VF* tops = rows_[r].tops;
      for (int64_t g = 0; g < groups; ++g) {
        VF top = tops[g];
        for (int64_t b = g + groups; b < blocks; b += groups) top = max(top, tops[b]);
        store(values(r) + k + g * kLanes, top);
      }
      sizes_[r] = typename P::I(k + groups * kLanes);
      warm_next(batch, r, 0);
    });
    batch.bound = listed ? solve_lists(batch, listed, false).level : batch.bound;
  }

  // Takes the rows with too many candidates off `listed`.
  MEP_INLINE void list_candidates(const Batch<T>& batch, VI& listed) {
    // A bound that overflowed is still a bound at the largest float.
    const VF largest = (VF)((VI)P::floats(P::kInf) - 1);
    VF threshold = -add_up<P>(-min(batch.bound, largest), batch.margin);
    if (task_.norm == Norm::kL2 || task_.losses) {
      // A negative just below the threshold may still count: on the grid, or as a tie.
      const VF size = max(max(batch.lowest, -batch.lowest), max(batch.highest, -batch.highest));
      const VF slack = max(size, batch.margin) / F(P::kSmallestNormal / 8);
      threshold -= max(slack, (VF)P::ints(4 * P::kSmallestNormal));
    }
    each(listed, [&](int r) {
      const int64_t k = batch.positives[r];
      const int64_t size =
          rows_[r].list_above(batch.scores(r), threshold[r], hits_, places(r), k, room_);
      sizes_[r] = typename P::I(size);
      warm_next(batch, r, 1);
      if (size > room_) {
        listed[r] = 0;
      } else {
        fetch(batch, r, k, size);
      }
    });
  }

  static MEP_INLINE Extremes<P> one_row(const Batch<T>& batch, int r) {
    return {P::floats(batch.lowest[r]), P::floats(batch.highest[r]), P::floats(batch.margin[r]),
            P::floats(batch.bound[r]),  P::ints(batch.positives[r]), P::ints(-1)};
  }

  Solved<P> solve_lists(const Batch<T>& batch, VI listed, bool with_loss) {
    const VF nothing = P::floats(-P::kInf);
    const VI sizes = sizes_ & listed;
    const int64_t longest = reduce_max(sizes)[0];
    if (batch_size_ > 1 && longest <= kAcrossLimit) {
      for (int j = 0; j < longest; j += kLanes) {
        VF square[kLanes];
        MEP_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load<VF>(values(r) + j);
        transpose(square);
        MEP_UNROLL for (int c = 0; c < kLanes; ++c) {
          x_[j + c] = sizes > j + c ? square[c] : nothing;
          negative_[j + c] = batch.positives <= j + c;
        }
      }
      Extremes<P> rows = batch;
      rows.open = listed;
      return solve<kAcross>(task_.norm, with_loss, rows, Entries<P>{x_, negative_, u_, longest});
    }
    Solved<P> solved{};
    each(listed, [&](int r) {
      const int64_t vectors = (sizes[r] + kLanes - 1) / kLanes;
      for (int64_t j = 0; j < vectors; ++j) {
        const VI index = P::lane_numbers() + typename P::I(j * kLanes);
        x_[j] = index < sizes[r] ? load<VF>(values(r) + j * kLanes) : nothing;
        negative_[j] = index >= batch.positives[r];
      }
      solved.take(r, solve_along(batch, r, vectors, with_loss));
    });
    return solved;
  }

  Solved<P> solve_whole(const Batch<T>& batch, int r) {
    rows_[r].spread(batch.scores(r), x_, negative_);
    return solve_along(batch, r, blocks_ * 64 / kLanes, task_.losses);
  }

  Solved<P> solve_along(const Batch<T>& batch, int r, int64_t vectors, bool with_loss) {
    const Entries<P> entries{x_, negative_, u_, vectors};
    return solve<kAlong>(task_.norm, with_loss, one_row(batch, r), entries);
  }

  MEP_INLINE void patch(const Batch<T>& batch, int r) const {
    const Clamp<T> clamp(batch, r);
    const int32_t* place = places(r);
    const F* value = values(r);
    Raw* targets = batch.targets(r);
    Raw unused;  // Storing somewhere either way avoids a branch that cannot be predicted.
    const int64_t k = batch.positives[r], size = sizes_[r];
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
  const int batch_size_;
  const int64_t blocks_;
  const int64_t room_;    // The longest list that is worth keeping.
  const int64_t stride_;  // Lists overrun `room_` before they are given up.
  char* memory_;
  Blocks<T> rows_[kLanes];
  int32_t *hits_, *places_;
  F* values_;
  VF* x_ = nullptr;
  VI *negative_, *u_;
  VI sizes_{};
};

}  // namespace
}  // namespace mep
