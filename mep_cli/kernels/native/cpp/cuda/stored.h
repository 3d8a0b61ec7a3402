// The four stored dtypes. Entries are moved as raw bits, so that those which stay keep them.
//
// `widen` is exact, `round_up` gives the least value of the dtype that is no less, and `to_raw`
// takes only what `round_up` gave.
#pragma once

#include "numbers.h"

namespace mep::gpu {

template <class Float, class Bits, Bits kNanBits>
struct Full {
  using F = Float;
  using Raw = Bits;
  static constexpr Raw kNan = kNanBits;
  static MEP_DEVICE F widen(Raw raw) { return bit_cast<F>(raw); }
  static MEP_DEVICE F round_up(F x) { return x; }
  static MEP_DEVICE Raw to_raw(F x) { return bit_cast<Raw>(x); }
};

using Float32 = Full<float, uint32_t, 0x7fc00000>;
using Float64 = Full<double, uint64_t, 0x7ff8000000000000>;

template <int Dropped>
MEP_DEVICE float drop_bits_up(float x) {
  constexpr int32_t kLow = (1 << Dropped) - 1;
  return from_key<float>((to_key(x) + kLow) & ~kLow);
}

struct Bfloat16 {
  using F = float;
  using Raw = uint16_t;
  static constexpr Raw kNan = 0x7fc0;
  static MEP_DEVICE F widen(Raw raw) { return bit_cast<F>(uint32_t{raw} << 16); }
  static MEP_DEVICE F round_up(F x) { return drop_bits_up<16>(x); }
  static MEP_DEVICE Raw to_raw(F x) { return Raw(bit_cast<uint32_t>(x) >> 16); }
};

struct Float16 {
  using F = float;
  using Raw = uint16_t;
  static constexpr Raw kNan = 0x7e00;
  static MEP_DEVICE F widen(Raw raw) { return __half2float(__ushort_as_half(raw)); }
  static MEP_DEVICE Raw to_raw(F x) { return __half_as_ushort(__float2half_rn(x)); }
  static MEP_DEVICE F round_up(F x) {
    constexpr F kLargest = 65504.0f, kSmallestNormal = 0x1p-14f, kStep = 0x1p-24f;
    const F rounded = fabs(x) < kSmallestNormal ? ceil(x / kStep) * kStep : drop_bits_up<13>(x);
    return rounded > kLargest ? Limits<F>::kInf : rounded;
  }
};

}  // namespace mep::gpu
