// Each row's highest float32 products, of which an integer product rules out nearly all.
//
// With the centres taken out of a row h and a class w, and both rounded to h' and w' (packing.h),
//
//     |score - (h'.w' + offset(h) + offset(w))| <= spread(h) spread(w) + slack(h)
//
// The slack covers float32's own rounding, in the score and in the offsets. A class whose upper
// bound is below the row's bar is dropped while its sum is in a register. The others go to
// contest.h.
#pragma once

#include "contest.h"

namespace mep {
namespace {

// To each lane's sum, adds the products of the integers in its two words. `a` has unsigned bytes.
template <bool Bytes>
MEP_INLINE VI add_products(VI sums, VI a, VI b) {
#if defined(__AVX512VNNI__) && MEP_VECTOR_BYTES == 64
  if constexpr (Bytes) sums = (VI)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
  if constexpr (!Bytes) sums = (VI)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__) && MEP_VECTOR_BYTES == 64
  static_assert(!Bytes);
  sums += (VI)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && MEP_VECTOR_BYTES == 32
  static_assert(!Bytes);
  sums += (VI)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__) && MEP_VECTOR_BYTES == 16
  static_assert(!Bytes);
  sums += (VI)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else  // For the self test, so that any machine can check the arithmetic of both.
  constexpr int kBits = Bytes ? 8 : 16;
  for (int shift = 0; shift < 32; shift += kBits) {
    const VI x = (VI)((Single::VU)a << shift) >> (32 - kBits);
    sums += (Bytes ? x & 255 : x) * ((VI)((Single::VU)b << shift) >> (32 - kBits));
  }
#endif
  return sums;
}

template <bool Bytes>
bool pack_classes(const mep_screen& screen, int64_t first, int64_t last) {
  const Packer<Bytes> packer(screen, Side::kClasses);
  if (!packer.has_memory()) return false;
  for (; first < round_up(last, MEP_PANEL); first += kLanes) {
    VF* group = static_cast<VF*>(screen.packed) + first / kLanes * packer.group_size(screen.width);
    packer.pack(screen.vectors, first, screen.classes, group);
    VF bias{};
    for (int i = 0; i < kLanes; ++i) {
      bias[i] = first + i >= screen.classes ? -kInf : screen.bias ? screen.bias[first + i] : 0;
    }
    group[kOffset] += bias;
  }
  return true;
}

// What is gathered from all of a row's integer scores, beside its highest.
enum class Extra { kNone, kLowest, kTail };

template <bool Bytes, Extra kExtra>
class Screen {
  // The sums of so many rows and groups of classes fill the registers. Those groups are a *panel*.
  static constexpr int kRows = kLanes == 16 ? 8 : 4, kGroups = kLanes == 16 ? 3 : 2;
  static constexpr int kPanel = kGroups * kLanes;
  static constexpr int kBlock = 128;            // So many rows share a pass over the classes.
  static constexpr int kSummed = 256 * kPanel;  // A float may hold the tail of so many classes.
  // Of a score or a bound, for adding the bias. No length bounds that.
  static constexpr float kLastBits = 16 * kRounding;
  static_assert(MEP_PANEL % kPanel == 0 && kLanes % kRows == 0);

 public:
  Screen(const mep_screen& screen, const mep_search& search)
      : screen_(screen),
        search_(search),
        packer_(screen, Side::kRows),
        group_size_(packer_.group_size(screen.width)),
        classes_(static_cast<const VF*>(screen.packed)),
        packed_(kBlock / kLanes * group_size_),
        lists_(min<int64_t>(kBlock, search.rows) * 3 * Contest::room(search.length, screen.width)),
        scratch_(Contest::room(search.length, screen.width)),
        block_(1) {}

  bool run() {
    const bool has_memory = packed_.data && lists_.data && scratch_.data && block_.data;
    if (!has_memory || !packer_.has_memory()) return false;
    VF longest{}, widest{};
    for (int64_t g = 0; g * kLanes < screen_.classes; ++g) {
      longest = max(longest, classes_[g * group_size_ + kLength]);
      widest = max(widest, classes_[g * group_size_ + kSpread]);
    }
    for (int64_t first = 0; first < search_.rows; first += kBlock) {
      const int count = int(min<int64_t>(kBlock, search_.rows - first));
      start(first, count, reduce_max(longest)[0]);
      for (int64_t c = 0; c < screen_.classes; c += kPanel) {
        screen_panel(c, count);
        if (c % kSummed == 0 || c + kPanel >= screen_.classes) {
          for (int r = 0; r < count; ++r) hand_over(first, r);
        }
      }
      for (int r = 0; r < count; ++r) {
        block_->contests[r].finish();
        float& error = search_.errors[first + r];
        error = max(error, block_->rows[r].spread * reduce_max(widest)[0]);
      }
    }
    return true;
  }

 private:
  struct Row {
    float step, spread, offset, slack;
    float cut;     // The bar, for upper bounds that lack the row's offset and slack.
    float origin;  // The same without the slack, from which the tail is measured.
  };

  struct Block {
    VF extras[kBlock];
    // The vectors of upper bounds in which a class is above the cut. One more takes the others.
    VF hits[kBlock * kGroups + 1];
    int32_t places[kBlock * kGroups + 1];
    Row rows[kBlock];
    Contest contests[kBlock];
    int64_t first;
  };

  struct Blocks : Memory<Block> {
    using Memory<Block>::Memory;
    Block* operator->() const { return this->data; }
  };

  void start(int64_t first, int count, float longest) const {
    const int64_t width = screen_.width, room = 3 * Contest::room(search_.length, width);
    const float of_centres = dot(screen_.row_centre, screen_.class_centre, width);
    // A term of the score is rounded up to width / 32 + 7 times, and one of an offset up to
    // width / kLanes + kLanes + 4 times.
    const float roundings = (width / 32 + width / kLanes + 64) * kRounding * 1.01f;
    block_->first = first;
    for (int r = 0; r < round_up(count, kRows); ++r) {
      VF* group = packed_.data + r / kLanes * group_size_;
      const int lane = r % kLanes;
      if (!lane) packer_.pack(search_.embeddings, first + r, search_.rows, group);
      Row& row = block_->rows[r];
      row = {group[kStep][lane],
             group[kSpread][lane],
             group[kOffset][lane] + of_centres,
             roundings * group[kLength][lane] * longest,
             kInf,
             kInf};
      block_->extras[r] = kExtra == Extra::kLowest ? Single::floats(kInf) : VF{};
      if (r >= count) continue;
      block_->contests[r].start(screen_, search_, first + r, lists_.data + r * room, scratch_.data);
      if (!(row.slack < kInf)) block_->contests[r].give_up();
      note_bar(r);
    }
  }

  MEP_INLINE void note_bar(int r) const {
    if (const float bar = block_->contests[r].bar(); bar < kInf) {
      Row& row = block_->rows[r];
      row.origin = bar - row.offset;
      row.cut = row.origin - row.slack - kLastBits * __builtin_fabsf(bar);
    } else {
      block_->rows[r].cut = kInf;
    }
  }

  // Moves a row's extra to the results. For a tail, that must come before its bar changes.
  MEP_INLINE void hand_over(int64_t first, int r) const {
    VF& extra = block_->extras[r];
    if constexpr (kExtra == Extra::kTail) {
      search_.tails[first + r] += reduce_sum(extra)[0];
      extra = VF{};
    } else if constexpr (kExtra == Extra::kLowest) {
      const Row& row = block_->rows[r];
      const float least = reduce_min(extra)[0];
      const float bound = least + row.offset - row.slack - kLastBits * __builtin_fabsf(least);
      search_.lowest[first + r] = min(search_.lowest[first + r], bound);
    }
  }

  MEP_INLINE void screen_panel(int64_t first, int count) const {
    const VF* panel = classes_ + first / kLanes * group_size_;
    Block& block = *block_.data;
    int hits = 0;
    for (int r = 0; r < count; r += kRows) {
      bool is_open = false;
      MEP_UNROLL for (int i = 0; i < kRows; ++i) is_open |= block.rows[r + i].cut < kInf;
      if (is_open) hits = screen_rows(panel, screen_.classes - first, r, hits);
    }
    bool is_any_full = false;
    for (int h = 0; h < hits; ++h) {
      const int r = block.places[h] / 4, g = block.places[h] % 4;
      const Row row = block.rows[r];
      const VF upper = block.hits[h] + row.offset;
      const VF lower = upper - 2 * row.spread * panel[g * group_size_ + kSpread];
      const VF slack = row.slack + kLastBits * (VF)((VI)upper & Single::kMagnitude);
      const VI ids = Single::lane_numbers() + int32_t(screen_.first + first + g * kLanes);
      const uint64_t bits = above(block.hits[h], Single::floats(row.cut));
      block.contests[r].add(bits, ids, lower - slack, upper + slack);
      is_any_full |= block.contests[r].is_full();
    }
    for (int h = 0; is_any_full && h < hits; ++h) {
      const int r = block.places[h] / 4;
      if (!block.contests[r].is_full()) continue;
      hand_over(block.first, r);
      block.contests[r].make_room(first);
      note_bar(r);
    }
  }

  // Rows from `first` on, with a panel that has `left` classes or is full. Returns the new `hits`.
  MEP_APART int screen_rows(const VF* panel, int64_t left, int first, int hits) const {
    const int64_t size = group_size_;
    const VF* group = packed_.data + first / kLanes * size;
    const int32_t* words = reinterpret_cast<const int32_t*>(group) + first % kLanes;
    VI sums[kRows][kGroups];
    MEP_UNROLL for (int r = 0; r < kRows; ++r) {
      MEP_UNROLL for (int g = 0; g < kGroups; ++g) sums[r][g] = (VI)panel[g * size + kStart];
    }
    int64_t j = kFacts;
    do {
      VI classes[kGroups];
      MEP_UNROLL for (int g = 0; g < kGroups; ++g) classes[g] = (VI)panel[g * size + j];
      MEP_UNROLL for (int r = 0; r < kRows; ++r) {
        const VI word = Single::ints(words[j * kLanes + r]);
        MEP_UNROLL for (int g = 0; g < kGroups; ++g) {
          sums[r][g] = add_products<Bytes>(sums[r][g], word, classes[g]);
        }
      }
    } while (++j < size);

    Block& block = *block_.data;
    MEP_UNROLL for (int r = 0; r < kRows; ++r) {
      const Row row = block.rows[first + r];
      VF& extra = block.extras[first + r];
      MEP_UNROLL for (int g = 0; g < kGroups; ++g) {
        const VF* facts = panel + g * size;
        const VF guess = Single::to_float(sums[r][g]) * (facts[kStep] * row.step) + facts[kOffset];
        const VF error = facts[kSpread] * row.spread, upper = guess + error;
        block.hits[hits] = upper, block.places[hits] = 4 * (first + r) + g;
        hits += above(upper, Single::floats(row.cut)) != 0;
        if constexpr (kExtra == Extra::kTail) {
          extra += upper > row.cut ? VF{} : power_of_two((guess - row.origin) * screen_.sharpness);
        } else if constexpr (kExtra == Extra::kLowest) {
          const VI is_real = Single::lane_numbers() + g * kLanes < int32_t(left);
          extra = is_real ? min(extra, guess - error) : extra;
        }
      }
    }
    return hits;
  }

  const mep_screen screen_;  // Copies, which the compiler need not reload after each store.
  const mep_search search_;
  const Packer<Bytes> packer_;
  const int64_t group_size_;
  const VF* const classes_;
  const Memory<VF> packed_;  // The block's rows.
  const Memory<float> lists_;
  const Memory<int32_t> scratch_;
  const Blocks block_;
};

}  // namespace
}  // namespace mep
