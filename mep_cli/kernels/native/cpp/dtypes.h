// The four stored dtypes: how each is loaded, rounded up to, and stored.
//
// Entries are moved as integers ("raw" bits, zero-extended to a lane), so that those which stay
// keep their bits, subnormals and NaN payloads included.
#pragma once

#include "simd.h"

namespace mep {
namespace {

template <class P, class Bits>
struct Stored {
  using Work = P;
  using Raw = Bits;
  using VF = typename P::VF;
  using VI = typename P::VI;
  using Packed = typename VectorOf<Bits, P::kLanes * sizeof(Bits)>::type;

  static MEP_INLINE VI load_raw(const Raw* from) {
#if defined(__AVX2__) && MEP_VECTOR_BYTES == 32
    // GCC would widen each half on its own.
    if constexpr (sizeof(Raw) == 2) return (VI)_mm256_cvtepu16_epi32(load<__m128i>(from));
#endif
    return __builtin_convertvector(load<Packed>(from), VI);
  }
  static MEP_INLINE void store_raw(Raw* to, VI raw) {
    store(to, __builtin_convertvector(raw, Packed));
  }
};

template <class P, class Bits>
struct Full : Stored<P, Bits> {
  using VF = typename P::VF;
  static constexpr Bits kNan = P::kMagnitude - P::kSmallestNormal / 2 + 1;
  static MEP_INLINE VF load_floats(const Bits* from) { return load<VF>(from); }
  static MEP_INLINE typename P::F load_one(const Bits* from) { return load<typename P::F>(from); }
  static MEP_INLINE VF round_up(VF v) { return v; }
  static MEP_INLINE typename P::VI to_raw(VF v) { return (typename P::VI)v; }
};

using Float32 = Full<Single, uint32_t>;
using Float64 = Full<Double, uint64_t>;

// Rounds towards +inf until the last `Dropped` bits are zero.
template <int Dropped>
MEP_INLINE Single::VF drop_bits_up(Single::VF v) {
  constexpr int32_t low = (1 << Dropped) - 1;
  const auto bits = (Single::VI)v;
  return (Single::VF)((bits + ((bits > 0) & low)) & ~low);
}

struct Bfloat16 : Stored<Single, uint16_t> {
  static constexpr Raw kNan = 0x7fc0;
  static MEP_INLINE VF load_floats(const Raw* from) { return (VF)(load_raw(from) << 16); }
  static MEP_INLINE float load_one(const Raw* from) {
    const uint32_t bits = uint32_t{load<Raw>(from)} << 16;
    return load<float>(&bits);
  }
  static MEP_INLINE VF round_up(VF v) { return drop_bits_up<16>(v); }
  static MEP_INLINE VI to_raw(VF v) { return (VI)((Single::VU)v >> 16); }
};

// Its subnormals are normal in float32, so they keep their values.
struct Float16 : Stored<Single, uint16_t> {
  static constexpr Raw kNan = 0x7e00;
  static constexpr float kLargest = 65504.0f, kSmallestNormal = 0x1p-14f, kStep = 0x1p-24f;
  static constexpr int32_t kRebias = (127 - 15) << 23;

  static MEP_INLINE VF load_floats(const Raw* from) {
#if defined(__AVX512F__) && MEP_VECTOR_BYTES == 64
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__F16C__) && MEP_VECTOR_BYTES == 32
    return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__) && MEP_VECTOR_BYTES == 16
    return vcvt_f32_f16(load<float16x4_t>(from));
#else
    const VI raw = load_raw(from), size = raw & 0x7fff;
    const VI normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
    const VI small = (VI)(Single::to_float(size) * kStep);
    return (VF)((size < 0x400 ? small : normal) | (raw & 0x8000) << 16);
#endif
  }

  static MEP_INLINE float load_one(const Raw* from) {
#if defined(__F16C__)
    return _cvtsh_ss(load<Raw>(from));
#else
    const Raw lanes[Single::kLanes] = {load<Raw>(from)};
    return load_floats(lanes)[0];
#endif
  }

  static MEP_INLINE VF round_up(VF v) {
    const VI small = (v < kSmallestNormal) & (v > -kSmallestNormal);
    const VF steps = small ? v / kStep : VF{};
    VI whole = Single::truncate(steps);
    whole -= Single::to_float(whole) < steps;
    const VF rounded = small ? Single::to_float(whole) * kStep : drop_bits_up<13>(v);
    return rounded > kLargest ? Single::floats(Single::kInf) : rounded;
  }

  // Exact for finite float16 values; infinite bounds are never stored.
  static MEP_INLINE VI to_raw(VF v) {
    const VI size = (VI)v & Single::kMagnitude;
    const VI small = (VF)size < kSmallestNormal;
    const VI steps = Single::truncate(small ? (VF)size / kStep : VF{});
    return (small ? steps : (size - kRebias) >> 13) | ((VI)v >> 16 & 0x8000);
  }
};

}  // namespace
}  // namespace mep
