// Rounds vectors to small integers, and notes how far that can move their products. See screen.h.
//
// A *group* is as many vectors as there are lanes, each in its own lane: a few facts about them,
// and then their integers in 32-bit *words*, four bytes or two shorts to a word.
#pragma once

#include <cstdlib>

#include "mep.h"
#include "simd.h"

namespace mep {
namespace {

using VF = Single::VF;
using VI = Single::VI;
constexpr int kLanes = Single::kLanes;
constexpr float kInf = Single::kInf;
constexpr float kRounding = 0x1p-24f;  // The relative error of one operation on floats.
constexpr float kToWhole =
    0x1.8p23f;  // A sum with it is rounded to a whole number, in its last bits.

// Lengths count as no less than the first, which covers all that underflows. A vector that is
// longer than the second might overflow, and has no bound.
constexpr float kShortest = 0x1p-50f, kLongest = 0x1p50f;

enum Fact {
  kStep,    // What each integer stands for.
  kSpread,  // A row's times a class's bounds the error of their integer product.
  kOffset,  // What taking out the centres took from each product.
  kLength,  // No less than its length or the centre's. It is infinite if there is no bound.
  kStart,   // Of a class's sums. It undoes the 128 that makes a row's bytes unsigned.
  kFacts
};

constexpr int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// Aligned memory that is not filled.
template <class T>
struct Memory {
  explicit Memory(int64_t count)
      : data(static_cast<T*>(std::aligned_alloc(64, round_up(sizeof(T) * count, 64)))) {}
  Memory(const Memory&) = delete;
  ~Memory() { std::free(data); }
  T& operator[](int64_t i) const { return data[i]; }
  T* const data;
};

MEP_INLINE VF roots(VF v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// The sum has one order on every vector path: 32 running sums, which are then folded in halves.
MEP_INLINE float dot(const float* a, const float* b, int64_t width) {
  constexpr int kSums = 32, kVectors = kSums / kLanes;
  VF sums[kVectors] = {};
  const auto add = [&](const float* x, const float* y) {
    MEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[v] += load<VF>(x + v * kLanes) * load<VF>(y + v * kLanes);
    }
  };
  int64_t j = 0;
  for (; j + kSums <= width; j += kSums) add(a + j, b + j);
  if (j < width) {
    float x[kSums] = {}, y[kSums] = {};
    std::memcpy(x, a + j, sizeof(float) * (width - j));
    std::memcpy(y, b + j, sizeof(float) * (width - j));
    add(x, y);
  }
  MEP_UNROLL for (int half = kVectors / 2; half; half /= 2) {
    MEP_UNROLL for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return reduce_sum(sums[0])[0];
}

enum class Side { kRows, kClasses };

template <bool Bytes>
class Packer {
  static constexpr int kPerWord = Bytes ? 4 : 2, kBits = 32 / kPerWord;
  static constexpr int kMixed = 128;  // The most dimensions that are mixed with each other.
  // Shorts are limited by their length too, so that no sum of their products leaves 32 bits.
  static constexpr float kMostInteger = Bytes ? 127 : 32700, kMostLength = 46000;

 public:
  static constexpr int64_t words(int64_t width) { return (width + kPerWord - 1) / kPerWord; }
  static constexpr int64_t group_size(int64_t width) { return kFacts + words(width); }

  Packer(const mep_screen& screen, Side side)
      : width_(screen.width),
        is_rows_(side == Side::kRows),
        jitters_(screen.sharpness != 0),
        centre_(is_rows_ ? screen.row_centre : screen.class_centre),
        other_centre_(is_rows_ ? screen.class_centre : screen.row_centre),
        centre_length_(__builtin_sqrtf(dot(centre_, centre_, width_)) + kShortest),
        usual_error_(Bytes ? 0.007f : __builtin_sqrtf(width_ / 12.f) / kMostLength),
        factors_(width_),
        x_(round_up(width_, kLanes)) {
    if (!has_memory()) return;
    for (int64_t j = 0, size; j < width_; j += size) {
      const float root = __builtin_sqrtf(size = mixed_from(j));
      for (int64_t i = j; i < j + size; ++i) {
        factors_[i] = (is_rows_ ? screen.balance[i] : 1 / screen.balance[i]) / root;
      }
    }
  }

  bool has_memory() const { return factors_.data && x_.data; }

  // Vectors [first, first + kLanes) of `count`. The last stands in for any that are past the end.
  void pack(const float* vectors, int64_t first, int64_t count, VF* group) const {
    const float* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = vectors + min(first + i, count - 1) * width_;
    centre(from, group);
    mix();
    if (jitters_) jitter();
    round(group);
  }

 private:
  int64_t mixed_from(int64_t j) const {
    return min<int64_t>(kMixed, int64_t{1} << (63 - __builtin_clzll(width_ - j)));
  }

  // Fills `x_` with the centred and balanced dimensions.
  MEP_INLINE void centre(const float* const* from, VF* group) const {
    VF squares{}, offset{};
    for (int64_t j = 0; j < width_; j += kLanes) {
      const int64_t size = min<int64_t>(kLanes, width_ - j);
      VF square[kLanes], part{};
      if (size == kLanes) {
        MEP_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<VF>(from[i] + j);
      } else {
        VF last[kLanes] = {};
        for (int i = 0; i < kLanes; ++i) std::memcpy(last + i, from[i] + j, sizeof(float) * size);
        MEP_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = last[i];
      }
      transpose(square);
      MEP_UNROLL for (int i = 0; i < kLanes; ++i) {
        const VF x = i < size ? square[i] - centre_[j + i] : VF{};
        squares += x * x;
        part += i < size ? x * other_centre_[j + i] : x;
        x_[j + i] = i < size ? x * factors_[j + i] : x;
      }
      offset += part;
    }
    group[kOffset] = offset;
    group[kLength] = roots(squares) + centre_length_;
  }

  // A Hadamard transform. It keeps products as they are, and shares out a large dimension.
  MEP_INLINE void mix() const {
    for (int64_t j = 0, size; j < width_; j += size) {
      VF* const block = x_.data + j;
      size = mixed_from(j);
      for (int64_t half = 1; half < size; half *= 2) {
        for (VF* x = block; x < block + size; x += half) {
          for (const VF* end = x + half; x < end; ++x) {
            const VF a = x[0], b = x[half];
            x[0] = a + b, x[half] = a - b;
          }
        }
      }
    }
  }

  // A tail relies on rounding errors that point anywhere. Equal numbers would all have one error,
  // and mixing makes those of a vector with a single dimension. So each gets a factor of its own.
  MEP_INLINE void jitter() const {
    for (int64_t j = 0; j < width_; ++j) {
      const float factor = 1 + float(uint64_t(j * j) * 0x9e3779b97f4a7c15 >> 44) * 0x1p-23f;
      x_[j] *= is_rows_ ? factor : 1 / factor;
    }
  }

  MEP_INLINE void round(VF* group) const {
    const VF* x = x_.data;
    VF squares{}, largest{}, errors{};
    for (int64_t j = 0; j < width_; ++j) {
      squares += x[j] * x[j];
      largest = max(largest, (VF)((VI)x[j] & Single::kMagnitude));
    }
    const VF length = roots(squares) + kShortest;
    const VF step = max(largest / kMostInteger, length / kMostLength), inverse = 1 / step;
    VI sum{};
    for (int64_t w = 0; w < words(width_); ++w) {
      Single::VU word{};
      MEP_UNROLL for (int i = 0; i < kPerWord; ++i, ++x) {
        const VF shifted = *x * inverse + kToWhole, error = *x - (shifted - kToWhole) * step;
        const VI whole = (VI)shifted - (VI)Single::floats(kToWhole);
        word |= (Single::VU)(whole & ((1 << kBits) - 1)) << i * kBits;
        errors += error * error;
        sum += whole;
      }
      group[kFacts + w] = (VF)(Bytes && is_rows_ ? word ^ 0x80808080u : word);
    }
    // Centring, balancing, mixing and the screen's own arithmetic round fewer than 32 times.
    const VF error = roots(errors) + 32 * kRounding * length + kShortest, size = length + error;
    // With e for an error and n for a size, a product is off by at most e n' + n e'. By Cauchy's
    // inequality that is at most the product of two such roots, and nearly so for usual errors.
    // The last factor covers the rounding of all these sums of squares.
    const VF spread = roots(error * error / usual_error_ + size * size * usual_error_) * 1.005f;
    const VI is_bounded = (group[kLength] < kLongest) & (spread < kLongest);
    group[kStep] = step;
    group[kSpread] = spread;
    group[kLength] = is_bounded ? group[kLength] : Single::floats(kInf);
    group[kStart] = (VF)(Bytes ? sum * -128 : VI{});
  }

  const int64_t width_;
  const bool is_rows_, jitters_;
  const float *const centre_, *const other_centre_;
  const float centre_length_;
  const float usual_error_;  // Of rounding a vector, over its length.
  const Memory<float> factors_;
  const Memory<VF> x_;  // A vector for each dimension.
};

}  // namespace
}  // namespace mep
