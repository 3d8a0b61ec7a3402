// Exact arithmetic on one number at a time; keys.py and grid.py are its twins.
//
// A GPU keeps subnormals, so each function that may meet one flushes it to +0 itself.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define MEP_DEVICE __device__ __forceinline__

namespace mep::gpu {

template <class To, class From>
MEP_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// An integer as wide as the float F. As a key, it is in the order of the floats.
template <class F>
using Int = std::conditional_t<sizeof(F) == 4, int32_t, int64_t>;
// It holds the sum of a row of those.
template <class F>
using WideInt = std::conditional_t<sizeof(F) == 4, int64_t, __int128>;

template <class F>
struct Limits {
  static constexpr int kMantissa = sizeof(F) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(F) == 4 ? 127 : 1023;
  static constexpr Int<F> kMagnitude = sizeof(F) == 4 ? INT32_MAX : INT64_MAX;
  static constexpr Int<F> kSmallestNormalKey = Int<F>{1} << kMantissa;
  static constexpr F kSmallestNormal = sizeof(F) == 4 ? 0x1p-126 : 0x1p-1022;
  static constexpr F kInf = __builtin_huge_val();
  static constexpr F kNan = __builtin_nan("");
};

template <class F>
MEP_DEVICE F flush(F x) {
  return fabs(x) < Limits<F>::kSmallestNormal ? F{0} : x;
}

template <class F>
MEP_DEVICE Int<F> to_key(F x) {
  const auto bits = bit_cast<Int<F>>(x);
  return bits < 0 ? -(bits & Limits<F>::kMagnitude) : bits;
}

template <class F>
MEP_DEVICE F from_key(Int<F> key) {
  return key < 0 ? -bit_cast<F>(-key) : bit_cast<F>(key);
}

template <class F>
MEP_DEVICE F next_up(F x) {
  return x == 0 ? Limits<F>::kSmallestNormal : flush(from_key<F>(to_key(x) + 1));
}

// The least float that is no less than the exact x + margin.
template <class F>
MEP_DEVICE F add_up(F x, F margin) {
  const F sum = flush(x + margin);
  // One of the two differences is exact, so one of them shows a sum that was rounded down.
  return (sum - x < margin) | (sum - margin < x) ? next_up(sum) : sum;
}

// What a loss is measured from: see `origin_of` in keys.py.
template <class F>
MEP_DEVICE F origin_of(F level, F lowest) {
  return level <= next_up(lowest) ? lowest : level;
}

// The fixed-point grid on which L2 is solved.
template <class F>
class Grid {
  using L = Limits<F>;

 public:
  MEP_DEVICE Grid(F lowest, F highest, F margin) {
    const F largest = fmax(fmax(fabs(lowest), fabs(highest)), margin);
    // The scale can exceed the range of one float, so it has two factors.
    const int shift = L::kMantissa + 2 + L::kBias - int(to_key(largest) >> L::kMantissa);
    first_ = shift >> 1;
    second_ = shift - first_;
  }

  MEP_DEVICE Int<F> snap(F x) const {
    const F limit = F(Int<F>{1} << (L::kMantissa + 5));
    return Int<F>(fmin(fmax(x * power(first_) * power(second_), -limit), limit));
  }

  MEP_DEVICE F value_up(Int<F> steps) const {
    const F nearest = F(steps);
    const F up = Int<F>(nearest) < steps ? next_up(nearest) : nearest;
    return flush(up * power(-first_) * power(-second_));
  }

 private:
  static MEP_DEVICE F power(int exponent) {
    return bit_cast<F>(Int<F>(exponent + L::kBias) << L::kMantissa);
  }

  int first_, second_;
};

}  // namespace mep::gpu
