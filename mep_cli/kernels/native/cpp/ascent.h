// Dual coordinate ascent on a linear head. Its step is the L2 projection of a short list of scores.
// `mep_cli/heads/ascent.py` states the problem, and `heads/portable.py` does the same in NumPy.
#pragma once

#include <cstdlib>

#include "mep.h"
#include "solve.h"

namespace mep {
namespace {

class Ascent {
  using P = Single;
  using VF = P::VF;
  using VI = P::VI;
  static constexpr int kLanes = P::kLanes;
  static constexpr int kGroups = 16;  // A row's scores are dealt into so many, for their maxima.
  static constexpr int kAhead = 2048;  // Bytes. The processor's own prefetcher stops at each page.
  static_assert(MEP_HEAD_PADDING % kLanes == 0 && kGroups % kLanes == 0);

 public:
  // `spare` is how many more entries than classes a row may have.
  Ascent(const mep_ascent& state, int64_t spare)
      : state_(state), room_((max(state.classes + spare, state.stride) + 80) / 16 * 16) {
    memory_ = static_cast<float*>(std::aligned_alloc(64, sizeof(float) * kArrays * room_));
    if (memory_) std::memset(memory_, 0, sizeof(float) * state.stride);
  }
  Ascent(const Ascent&) = delete;
  ~Ascent() { std::free(memory_); }

  bool has_memory() const { return memory_ != nullptr; }

  void sweep(const mep_sweep& sweep) {
    const auto row_at = [&](int64_t turn) { return sweep.order[min(turn, sweep.count - 1)]; };
    for (int64_t turn = 0; turn < sweep.count; ++turn) {
      ask_for_addresses(row_at(turn + 4));
      ask_for_values(row_at(turn + 2));
      sweep.residuals[turn] = step(row_at(turn), sweep.relaxation);
    }
  }

  void review(const mep_review& review) {
    const float* own = review.own;
    for (int64_t r = 0, used = 0; r < review.count; ++r) {
      const List old = list_of(review.rows[r]);
      const List next{review.ids + used, review.duals + used, 0, old.positives, old.margin};
      if (own) {
        review.sizes[r] = int32_t(review_short_row(review, r, own, old, next));
        own += old.size;
      } else {
        review.sizes[r] = int32_t(review_whole_row(review, r, old, next));
      }
      used += review.sizes[r];
    }
  }

 private:
  // The first holds a row's embedding, or its scores.
  enum Array { kRow, kValues, kIds, kNegative, kScratch, kPlaces, kArrays };

  struct List {
    int32_t* ids;
    float* duals;
    int64_t size, positives;
    float margin;
  };

  struct Found {
    float level, loss, lead;  // The level of a row that meets the margin is its least positive.
  };

  template <class T = float>
  MEP_INLINE T* array(Array which) const {
    return reinterpret_cast<T*>(memory_ + which * room_);
  }

  MEP_INLINE List list_of(int64_t row) const {
    const int64_t start = state_.starts[row];
    return {state_.ids + start, state_.duals + start, state_.starts[row + 1] - start,
            state_.positives[row], state_.margins[row]};
  }

  MEP_INLINE const float* embedding_of(int64_t row) const {
    return state_.embeddings + state_.places[row] * state_.width;
  }

  // Rows come in a random order, which the processor cannot foresee.
  MEP_INLINE void ask_for_addresses(int64_t row) const {
    const void* const all[] = {state_.places + row, state_.starts + row, state_.positives + row,
                               state_.margins + row, state_.softness + row};
    for (const void* address : all) __builtin_prefetch(address);
  }

  MEP_INLINE void ask_for_values(int64_t row) const {
    const float* embedding = embedding_of(row);
    for (int64_t j = 0; j < state_.width; j += 16) __builtin_prefetch(embedding + j, 0, 2);
    __builtin_prefetch(state_.ids + state_.starts[row]);
    __builtin_prefetch(state_.duals + state_.starts[row]);
  }

  // Pads the first `size` values to whole vectors, and marks the negatives among them.
  MEP_INLINE Entries<P> entries_of(int64_t size, int64_t positives) const {
    const int64_t vectors = (size + kLanes - 1) / kLanes;
    store(array(kValues) + size, P::floats(-P::kInf));
    for (int64_t j = 0; j < vectors; ++j) {
      array<VI>(kNegative)[j] = P::lane_numbers() + int32_t(j * kLanes) >= int32_t(positives);
    }
    return {array<VF>(kValues), array<VI>(kNegative), array<VI>(kScratch), vectors};
  }

  // Solves the first `size` values, which start with the list's positives.
  MEP_INLINE Found project(const List& list, int64_t size, bool with_loss) const {
    const Entries<P> entries = entries_of(size, list.positives);
    const VF inf = P::floats(P::kInf), margin = P::floats(list.margin);
    VF lowest = inf, highest = -inf;
    for (int64_t j = 0; j < entries.size; ++j) {
      lowest = min(lowest, entries.negative[j] ? inf : entries.x[j]);
      highest = max(highest, entries.negative[j] ? entries.x[j] : -inf);
    }
    lowest = reduce_min(lowest);
    highest = reduce_max(highest);
    const float lead = lowest[0] - highest[0];
    if (!(lead < list.margin)) return {lowest[0], 0, lead};
    const VI positives = P::ints(int32_t(list.positives));
    const Extremes<P> row{lowest, highest, margin, lowest, positives, P::ints(-1)};
    const Solved<P> solved = solve<kAlong>(Norm::kL2, with_loss, row, entries);
    return {solved.level[0], solved.loss[0], lead};
  }

  // Centres and scales a row's embedding. Returns its square length, with the constant's.
  MEP_INLINE float load_embedding(int64_t row) const {
    const float *from = embedding_of(row), *centre = state_.centre, *scale = state_.scale;
    float *to = array(kRow), rest = state_.constant * state_.constant;
    VF squares{};
    int64_t j = 0;
    for (const int64_t width = state_.width; j + kLanes <= width; j += kLanes) {
      const VF x = (load<VF>(from + j) - load<VF>(centre + j)) * load<VF>(scale + j);
      store(to + j, x);
      squares += x * x;
    }
    for (; j < state_.width; ++j) {
      to[j] = (from[j] - centre[j]) * scale[j];
      rest += to[j] * to[j];
    }
    return reduce_sum(squares)[0] + rest;
  }

  // Several classes at once share the loads of the embedding, and hide each other's latency.
  template <int Count>
  MEP_INLINE void score(const int32_t* ids, float* scores) const {
    const float *x = array(kRow), *weights[Count];
    const int64_t stride = state_.stride;
    VF sums[Count] = {};
    MEP_UNROLL for (int k = 0; k < Count; ++k) weights[k] = state_.weights + ids[k] * stride;
    for (int64_t j = 0; j < stride; j += kLanes) {
      MEP_UNROLL for (int k = 0; k < Count; ++k) {
        sums[k] += load<VF>(x + j) * load<VF>(weights[k] + j);
      }
    }
    MEP_UNROLL for (int k = 0; k < Count; ++k) {
      scores[k] = reduce_sum(sums[k])[0] + state_.biases[ids[k]] * state_.constant;
    }
  }

  MEP_INLINE void add_to_class(int32_t id, float factor) const {
    const float* x = array(kRow);
    const int64_t stride = state_.stride;
    float* weight = state_.weights + id * stride;
    for (int64_t j = 0; j < stride; j += kLanes) {
      store(weight + j, load<VF>(weight + j) + load<VF>(x + j) * factor);
    }
    state_.biases[id] += factor * state_.constant;
  }

  float step(int64_t row, float relaxation) const {
    const List list = list_of(row);
    const float q = load_embedding(row) / (state_.penalty * relaxation);
    const float stiffness = state_.softness[row] + q;
    if (!(stiffness > 0)) return 0;

    float* values = array(kValues);
    int64_t k = 0;
    for (; k + 4 <= list.size; k += 4) score<4>(list.ids + k, values + k);
    if (list.size - k == 3) score<3>(list.ids + k, values + k);
    if (list.size - k == 2) score<2>(list.ids + k, values + k);
    if (list.size - k == 1) score<1>(list.ids + k, values + k);
    for (k = 0; k < list.size; ++k) values[k] -= q * list.duals[k];

    // Rounding leaves the moves up and down unequal, and the proof needs them to add up to 0.
    const float level = project(list, list.size, false).level;
    float up = 0, down = 0, residual = 0;
    for (k = 0; k < list.positives; ++k) up += values[k] = max(level - values[k], 0.f);
    for (; k < list.size; ++k) down -= values[k] = min(level - list.margin - values[k], 0.f);
    const float moved = min(up, down) / stiffness;
    const float for_positives = up > 0 ? moved / up : 0, for_negatives = down > 0 ? moved / down : 0;

    for (k = 0; k < list.size; ++k) {
      const float dual = values[k] * (k < list.positives ? for_positives : for_negatives);
      const float change = dual - list.duals[k];
      if (change == 0) continue;
      list.duals[k] = dual;
      add_to_class(list.ids[k], change / state_.penalty);
      residual += change * change;
    }
    return residual * stiffness * stiffness;
  }

  // Puts the maxima of the groups after the positives' values, and returns the least of them.
  MEP_INLINE float list_maxima(int64_t entries, int64_t positives) const {
    constexpr int kVectors = kGroups / kLanes;
    const VF* scores = array<VF>(kRow);
    VF tops[kVectors], least = P::floats(P::kInf);
    MEP_UNROLL for (VF& top : tops) top = P::floats(-P::kInf);
    for (int64_t j = 0; j < entries; j += kGroups, scores += kVectors) {
      MEP_UNROLL for (int v = 0; v < kVectors; ++v) tops[v] = max(tops[v], scores[v]);
    }
    MEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(array(kValues) + positives + v * kLanes, tops[v]);
      least = min(least, tops[v]);
    }
    return reduce_min(least)[0];
  }

  // Appends the classes whose scores are above `threshold` to the `size` values and ids.
  MEP_INLINE int64_t list_above(int64_t entries, float threshold, int64_t size) const {
    const float* scores = array(kRow);
    float* values = array(kValues);
    int32_t* ids = array<int32_t>(kIds);
    for (int64_t first = 0; first < entries; first += 64) {
      uint64_t bits = 0;
      MEP_UNROLL for (int i = 0; i < 64; i += kLanes) {
        bits |= to_bits(load<VF>(scores + first + i) > threshold) << i;
      }
      for (; bits; bits &= bits - 1, ++size) {
        ids[size] = int32_t(first + __builtin_ctzll(bits));
        values[size] = scores[ids[size]];
      }
    }
    return size;
  }

  // The (k+1)-th largest of the first `size` values, which is the L1 level without a margin.
  MEP_INLINE float value_after(int64_t k, int64_t size, float least, float most) const {
    const VF low = P::floats(least);
    const Extremes<P> row{low, P::floats(most), VF{}, low, P::ints(int32_t(k)), P::ints(-1)};
    return solve_l1<kAlong>(row, entries_of(size, 0))[0];
  }

  // These three return the size of the `next` list.
  int64_t review_whole_row(const mep_review& review, int64_t r, const List& old, List next) const {
    const int64_t classes = state_.classes;
    const float* products = review.scores + r * classes;
    float* scores = array(kRow);
    int64_t k = 0;
    for (; k + kLanes <= classes; k += kLanes) {
      __builtin_prefetch((const void*)(uintptr_t(products + k) + kAhead));
      store(scores + k, load<VF>(products + k) + load<VF>(review.biases + k));
    }
    for (; k < classes; ++k) scores[k] = products[k] + review.biases[k];
    return review_row(review, r, classes, -P::kInf, old, next);
  }

  // Its entries are its list's classes and then the others, and their places stand in for ids.
  int64_t review_short_row(const mep_review& review, int64_t r, const float* own, const List& old,
                           List next) const {
    const int64_t length = review.length;
    std::memcpy(array(kRow), own, sizeof(float) * old.size);
    std::memcpy(array(kRow) + old.size, review.scores + r * length, sizeof(float) * length);
    List by_place = old;
    by_place.ids = array<int32_t>(kPlaces);
    for (int32_t k = 0; k < old.size; ++k) by_place.ids[k] = k;
    const int64_t size = review_row(review, r, old.size + length, review.bars[r], by_place, next);
    for (int32_t* id = next.ids; id < next.ids + size; ++id) {
      *id = *id < old.size ? old.ids[*id] : review.others[r * length + *id - old.size];
    }
    return size;
  }

  // Half the square distance to the nearest row with that level. No level gives less than the loss.
  MEP_INLINE float loss_at(float level, const List& list, int64_t size) const {
    const float* values = array(kValues);
    float squares = 0;
    for (int64_t k = 0; k < size; ++k) {
      const float move = k < list.positives ? level - values[k] : values[k] + list.margin - level;
      squares += max(move, 0.f) * move;
    }
    return squares / 2;
  }

  // Of the `entries` scores in the first array. No class that is not among them is above the `bar`.
  int64_t review_row(const mep_review& review, int64_t r, int64_t entries, float bar,
                     const List& old, List next) const {
    float *scores = array(kRow), *values = array(kValues);
    int64_t k;
    for (k = 0; k < 64; k += kLanes) store(scores + entries + k, P::floats(-P::kInf));

    // The positives stay, and so do the negatives that have a dual value.
    double pull = 0, squares = 0;
    for (k = 0; k < old.size; ++k) {
      const bool is_positive = k < old.positives;
      const double dual = old.duals[k];
      if (!is_positive && dual == 0) continue;
      next.ids[next.size] = old.ids[k];
      next.duals[next.size++] = old.duals[k];
      pull += dual * (double(scores[old.ids[k]]) - (is_positive ? old.margin : 0));
      squares += dual * dual;
      if (!is_positive) continue;
      values[k] = scores[old.ids[k]];
      scores[old.ids[k]] = -P::kInf;
    }

    // Leaving negatives out can only lower the level, so the maxima give a bound on those that move.
    const float least_maximum = list_maxima(entries, old.positives);
    const Found bound = project(old, old.positives + kGroups, false);
    const float may_move = bound.level - old.margin, slack = review.slack;
    const float threshold = max(may_move - slack, min(may_move, least_maximum));
    const int64_t listed = list_above(entries, threshold, old.positives);
    const Found found = project(old, listed, true);
    review.leads[r] = bound.lead;
    // If a class that was left out may move, the loss is rounded up, so that the gap stays a proof.
    const bool is_whole = !(bar + old.margin > found.level);
    review.losses[r] = is_whole ? found.loss : loss_at(bar + old.margin, old, listed);
    review.conjugates[r] = float(pull + squares * state_.softness[review.rows[r]] / 2);

    // The highest of the others join, if they are within the slack of moving.
    const float near = found.level - old.margin - slack;
    int32_t* ids = array<int32_t>(kIds);
    int64_t others = 0, room = max<int64_t>(review.room, next.size);
    float most = near;
    for (k = old.positives; k < next.size; ++k) scores[next.ids[k]] = -P::kInf;
    for (k = old.positives; k < listed; ++k) {
      most = max(most, values[others] = scores[ids[others] = ids[k]]);
      others += values[others] > near;
    }
    const float cut = others > room ? value_after(room, others, near, most) : near;
    for (const bool with_ties : {false, true}) {
      for (k = 0; k < others && room; ++k) {
        if (with_ties ? values[k] != cut : !(values[k] > cut)) continue;
        next.ids[next.size] = ids[k];
        next.duals[next.size++] = 0;
        --room;
      }
    }
    return next.size;
  }

  const mep_ascent state_;  // A copy, which the compiler need not reload after each store.
  const int64_t room_;      // Of each array, with 64 to spare for padding.
  float* memory_;
};

}  // namespace
}  // namespace mep
