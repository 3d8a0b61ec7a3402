// The classes that may yet be among one row's highest, each with bounds on its score. See screen.h.
//
// The k-th highest lower bound is the *bar*, and a class whose upper bound is below it is dropped.
// Exact scores are put off for as long as there is room, since most classes are dropped by then.
#pragma once

#include <initializer_list>

#include "mep.h"
#include "packing.h"

namespace mep {
namespace {

// 2 to a power that is not above 1, to within 0.0004%. It is 0 for very low powers, and for NaN.
MEP_INLINE VF power_of_two(VF x) {
  const VF shifted = x + kToWhole, f = x - (shifted - kToWhole);
  const VF y = (((0.009582853f * f + 0.05590643f) * f + 0.24024099f) * f + 0.6931242f) * f + 1;
  return x > -100 ? (VF)((Single::VU)y + ((Single::VU)shifted << 23)) : VF{};
}

// Moves the lanes whose bits are set to the front, in their order. Any others follow.
template <class V>
MEP_INLINE V compress(V v, uint64_t bits) {
#if defined(__AVX512F__) && MEP_VECTOR_BYTES == 64
  return (V)_mm512_mask_compress_epi32((__m512i)v, __mmask16(bits), (__m512i)v);
#elif defined(__AVX2__) && MEP_VECTOR_BYTES == 32
  static constexpr struct Orders {
    uint64_t lanes[256] = {};  // A byte for each.
    constexpr Orders() {
      for (int set = 1; set < 256; ++set)
        lanes[set] = lanes[set & (set - 1)] << 8 | __builtin_ctz(set);
    }
  } kOrders;
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kOrders.lanes[bits]));
  return (V)_mm256_permutevar8x32_epi32((__m256i)v, order);
#else
  for (int i = 0; bits; bits &= bits - 1) v[i++] = v[__builtin_ctzll(bits)];
  return v;
#endif
}

// Bit i is set if lane i of `x` is above that of `bar`.
MEP_INLINE uint64_t above(VF x, VF bar) {
#if defined(__AVX512F__) && MEP_VECTOR_BYTES == 64
  return _mm512_cmp_ps_mask(x, bar, _CMP_GT_OQ);  // GCC would go by way of a vector.
#else
  return to_bits(x > bar);
#endif
}

class Contest {
 public:
  // A list is narrowed once it is longer than this. In wider vectors more classes come within the
  // bound of the bar, and an exact score that is taken too early costs more.
  static int64_t limit(int64_t k, int64_t width) {
    return k * min<int64_t>(6 + width / 64, 24) + 16;
  }
  static int64_t room(int64_t k, int64_t width) {
    return round_up(limit(k, width) + 2 * MEP_PANEL, 16);
  }

  // Takes up what earlier calls found. `memory` has three times `room`, and `scratch` has it once.
  void start(const mep_screen& screen, const mep_search& search, int64_t row, float* memory,
             int32_t* scratch) {
    screen_ = &screen, search_ = &search, row_ = row, k_ = search.length, places_ = scratch;
    limit_ = limit(k_, screen.width);
    lower_ = memory, upper_ = memory + room(k_, screen.width);
    ids_ = reinterpret_cast<int32_t*>(memory + 2 * room(k_, screen.width));
    size_ = search.sizes[row];
    std::memcpy(lower_, search.scores + row * k_, sizeof(float) * size_);
    std::memcpy(upper_, lower_, sizeof(float) * size_);
    std::memcpy(ids_, search.ids + row * k_, sizeof(int32_t) * size_);
    bar_ = search.bars[row];
    has_changed_ = has_grown_ = false;
  }

  MEP_INLINE float bar() const { return bar_; }
  MEP_INLINE bool is_lost() const { return bar_ == kInf; }
  MEP_INLINE bool is_full() const { return size_ > limit_; }
  void give_up() { bar_ = kInf, size_ = 0, has_changed_ = true, has_grown_ = false; }

  // Those whose bits are set. Ids must rise.
  MEP_INLINE void add(uint64_t bits, VI ids, VF lower, VF upper) {
    put(size_, bits, ids, lower, upper);
    has_grown_ = true;
  }

  // `seen` classes of this call have been screened.
  MEP_APART void make_room(int64_t seen) {
    narrow();
    if (4 * size_ > 3 * limit_) settle(seen);
  }

  // Writes the highest, and the scores of the named classes that this call has.
  void finish() {
    if (has_grown_) narrow(), settle(screen_->classes);
    search_->credits[row_] += screen_->classes;
    for (int64_t i = search_->starts[row_]; i < search_->starts[row_ + 1]; ++i) {
      const int64_t id = search_->named[i];
      if (uint64_t(id - screen_->first) < uint64_t(screen_->classes)) search_->own[i] = score(id);
    }
    if (!has_changed_) return;
    search_->sizes[row_] = int32_t(size_), search_->bars[row_] = bar_;
    std::memcpy(search_->scores + row_ * k_, lower_, sizeof(float) * size_);
    std::memcpy(search_->ids + row_ * k_, ids_, sizeof(int32_t) * size_);
  }

 private:
  static constexpr int kAhead = 2;  // So many vectors are on their way from memory.

  MEP_INLINE void put(int64_t& end, uint64_t bits, VI ids, VF lower, VF upper) const {
    const int64_t at = end;
    float *const lowers = lower_, *const uppers = upper_;
    store(ids_ + at, compress(ids, bits));
    store(lowers + at, compress(lower, bits));
    store(uppers + at, compress(upper, bits));
    end = at + __builtin_popcountll(bits);
  }

  MEP_INLINE const float* vector_of(int64_t id) const {
    return screen_->vectors + (id - screen_->first) * screen_->width;
  }

  MEP_INLINE float score(int64_t id) const {
    const int64_t width = screen_->width;
    const float product = dot(search_->embeddings + row_ * width, vector_of(id), width);
    return screen_->bias ? product + screen_->bias[id - screen_->first] : product;
  }

  // Integers that sort as the floats do. It is its own inverse.
  static MEP_INLINE int32_t flip(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
  static MEP_INLINE int64_t key_of(float x) { return flip(load<int32_t>(&x)); }
  static MEP_INLINE float float_of(int64_t key) {
    const int32_t bits = flip(int32_t(key));
    return load<float>(&bits);
  }

  // Lifts the bar until k lower bounds reach it, or up to `spare` more, or more that tie.
  MEP_INLINE void lift_bar(int64_t spare) {
    store(lower_ + size_, Single::floats(-kInf));
    store(upper_ + size_, Single::floats(-kInf));
    VF most = Single::floats(-kInf);
    for (int64_t i = 0; i < size_; i += kLanes) most = max(most, load<VF>(lower_ + i));
    int64_t low = key_of(bar_), high = key_of(reduce_max(most)[0]) + 1;
    while (high - low > 1) {
      const int64_t middle = low + (high - low) / 2;
      const VF tried = Single::floats(float_of(middle));
      VI counts{};
      for (int64_t i = 0; i < size_; i += kLanes) counts -= load<VF>(lower_ + i) >= tried;
      const int64_t excess = reduce_sum(counts)[0] - k_;
      const int64_t is_low = excess >> 63;  // A branch here could not be foreseen.
      low += (middle - low) & ~is_low, high -= (high - middle) & is_low;
      if (uint64_t(excess) <= uint64_t(spare)) break;
    }
    const float bar = float_of(low);
    if (screen_->sharpness && bar > bar_) {
      search_->tails[row_] *= __builtin_exp2((double(bar_) - bar) * screen_->sharpness);
    }
    bar_ = bar, has_changed_ = true;
  }

  // Drops those that cannot reach the bar, once that is lifted. Any tail takes them at the middle
  // of their bounds.
  MEP_INLINE void drop() {
    const float bar = max(bar_, -__FLT_MAX__);
    if (const float sharpness = screen_->sharpness) {
      VF sum{};
      for (int64_t i = 0; i < size_; i += kLanes) {
        const VF upper = load<VF>(upper_ + i), middle = upper / 2 + load<VF>(lower_ + i) / 2;
        sum += upper < bar ? power_of_two((middle - bar) * sharpness) : VF{};
      }
      search_->tails[row_] += reduce_sum(sum)[0];
    }
    int64_t kept = 0;
    for (int64_t i = 0, size = size_; i < size; i += kLanes) {
      const VF upper = load<VF>(upper_ + i);
      const uint64_t bits = above(Single::floats(bar), upper) ^ ((1 << kLanes) - 1);
      put(kept, bits, load<VI>(ids_ + i), load<VF>(lower_ + i), upper);
    }
    size_ = kept;
  }

  void narrow() {
    const int32_t *named = search_->named, *ids = ids_;
    const int64_t first = search_->starts[row_], last = search_->starts[row_ + 1];
    const VF out = Single::floats(-kInf);
    store(ids_ + size_, Single::ints(-1));
    for (int64_t i = 0; i < size_; i += kLanes) {
      VI least = Single::ints(-1);  // Taken as unsigned, it becomes 0 for an id that is named.
      for (int64_t n = first; n < last; ++n) {
        least = (VI)min((Single::VU)least, (Single::VU)(load<VI>(ids + i) ^ named[n]));
      }
      store(lower_ + i, least == 0 ? out : load<VF>(lower_ + i));
      store(upper_ + i, least == 0 ? out : load<VF>(upper_ + i));
    }
    lift_bar(k_ / 8);
    drop();
  }

  // Gives an exact score, as both bounds, to those whose lower bound is at least that.
  // False if there is no credit for them.
  MEP_INLINE bool score_from(float least, int64_t seen) {
    int64_t count = 0;
    for (int32_t i = 0; i < size_; ++i) {
      places_[count] = i;
      count += (lower_[i] >= least) & (lower_[i] < upper_[i]);
    }
    if ((search_->credits[row_] -= count * MEP_EXACT_COST) + seen < 0) return false;
    for (int64_t n = -kAhead, width = screen_->width; count && n < count; ++n) {
      const float* ahead = vector_of(ids_[places_[min(n + kAhead, count - 1)]]);
      for (int64_t j = 0; j < width; j += 16) __builtin_prefetch(ahead + j);
      if (n >= 0) lower_[places_[n]] = upper_[places_[n]] = score(ids_[places_[n]]);
    }
    return true;
  }

  // Keeps the highest k. The likeliest are scored first, since that lifts the bar for the others.
  void settle(int64_t seen) {
    for (const float least : {bar_, -kInf}) {
      if (!score_from(least, seen)) return give_up();
      lift_bar(0);
      drop();
    }
    has_grown_ = false;
    if (size_ <= k_) return;
    int64_t ties = k_, kept = 0;  // Of equal scores, the first are the higher.
    for (int64_t i = 0; i < size_; ++i) ties -= lower_[i] > bar_;
    for (int64_t i = 0; i < size_; ++i) {
      ids_[kept] = ids_[i], lower_[kept] = upper_[kept] = lower_[i];
      kept += lower_[i] > bar_ || ties-- > 0;
    }
    if (screen_->sharpness) search_->tails[row_] += size_ - kept;
    size_ = kept;
  }

  const mep_screen* screen_;
  const mep_search* search_;
  int64_t row_, k_, limit_;
  float *lower_, *upper_;
  int32_t *ids_, *places_;
  int64_t size_;
  float bar_;
  bool has_changed_, has_grown_;  // Since the start, and since all were settled.
};

}  // namespace
}  // namespace mep
