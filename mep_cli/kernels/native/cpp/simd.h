// Vectors of MEP_VECTOR_BYTES bytes, on the vector extensions of GCC and Clang.
//
// rows.cc is compiled once for each instruction set. So everything that it includes has internal
// linkage and calls no library template: the linker could otherwise keep the AVX copy of a shared
// function and run it on a processor without AVX.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The native kernel needs x86-64 or 64-bit Arm."
#endif

#define MEP_INLINE inline __attribute__((always_inline))
// For a loop that is to have all the registers to itself.
#define MEP_APART __attribute__((noinline))
// Before a loop: do two of its turns at a time, or all of them.
#define MEP_PAIRS _Pragma("GCC unroll 2")
#define MEP_UNROLL _Pragma("GCC unroll 32")

namespace mep {
namespace {

constexpr int kVectorBytes = MEP_VECTOR_BYTES;

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes), may_alias));
};

// A working precision: F is the float, I the integer of its size, and Sum holds a row's total of I.
template <class Float, class Int, class Unsigned, class Total, int Mantissa, int Bias>
struct Precision {
  using F = Float;
  using I = Int;
  using Sum = Total;
  using VF = typename VectorOf<Float>::type;
  using VI = typename VectorOf<Int>::type;
  using VU = typename VectorOf<Unsigned>::type;
  static constexpr int kLanes = kVectorBytes / sizeof(Float);
  static constexpr int kMantissa = Mantissa;
  static constexpr int kBias = Bias;
  static constexpr int kSignBit = 8 * sizeof(Int) - 1;
  static constexpr Int kMagnitude = Int(~Unsigned{0} >> 1);
  static constexpr Int kSmallestNormal = Int{1} << Mantissa;
  static constexpr Float kInf = __builtin_inff();

  static MEP_INLINE VF floats(F value) { return value - VF{}; }
  static MEP_INLINE VI ints(I value) { return value - VI{}; }
  static MEP_INLINE VF to_float(VI v) { return __builtin_convertvector(v, VF); }
  static MEP_INLINE VI truncate(VF v) { return __builtin_convertvector(v, VI); }

  static MEP_INLINE VI lane_numbers() {
    VI numbers{};
    MEP_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
    return numbers;
  }

  // Lane i is all ones if bit `first` + i is set. Calls with a constant `first`, which must be a
  // multiple of the lanes, share the work of spreading `bits` over a vector.
  static MEP_INLINE VI from_bits(uint64_t bits, int first = 0) {
    const int within = first & kSignBit;
    const VI bit = (VI)((VU)ints(1) << (VU)(lane_numbers() + within));
    return (ints(I(bits >> (first - within))) & bit) == bit;
  }

  // The same, but only each lane's sign counts. That saves a step where lanes shift on their own.
  static MEP_INLINE VI signs_from_bits(uint64_t bits, int first) {
    if constexpr (kVectorBytes != 32) return from_bits(bits, first);
    const int within = first & kSignBit;
    return (VI)((VU)ints(I(bits >> (first - within))) << (VU)(kSignBit - within - lane_numbers()));
  }
};

using Single = Precision<float, int32_t, uint32_t, int64_t, 23, 127>;
using Double = Precision<double, int64_t, uint64_t, __int128, 52, 1023>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

// Both return `b` if either is NaN.
template <class T>
MEP_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
MEP_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

#if defined(__AVX2__) && MEP_VECTOR_BYTES == 32
// GCC would compare and blend.
MEP_INLINE Single::VF max(Single::VF a, Single::VF b) { return _mm256_max_ps(a, b); }
MEP_INLINE Single::VF min(Single::VF a, Single::VF b) { return _mm256_min_ps(a, b); }
MEP_INLINE Double::VF max(Double::VF a, Double::VF b) { return _mm256_max_pd(a, b); }
MEP_INLINE Double::VF min(Double::VF a, Double::VF b) { return _mm256_min_pd(a, b); }
#endif

template <class V>
MEP_INLINE auto unordered(V a, V b) {
#if defined(__AVX2__) && MEP_VECTOR_BYTES == 32
  if constexpr (sizeof(a[0]) == 4) {
    return (decltype(a < b))_mm256_cmp_ps(a, b, _CMP_UNORD_Q);
  } else {
    return (decltype(a < b))_mm256_cmp_pd(a, b, _CMP_UNORD_Q);
  }
#else
  return (a != a) | (b != b);
#endif
}

template <class V>
MEP_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
MEP_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Bit i is set if lane i, which is all ones or all zeros, is set.
template <class V>
MEP_INLINE uint64_t to_bits(V mask) {
  [[maybe_unused]] constexpr int size = sizeof(mask[0]);
#if defined(__AVX512F__) && MEP_VECTOR_BYTES == 64
  if constexpr (size == 1) return _mm512_movepi8_mask((__m512i)mask);
  if constexpr (size == 4) return _mm512_movepi32_mask((__m512i)mask);
  if constexpr (size == 8) return _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__) && MEP_VECTOR_BYTES == 32
  if constexpr (size == 1) return uint32_t(_mm256_movemask_epi8((__m256i)mask));
  if constexpr (size == 4) return uint32_t(_mm256_movemask_ps((__m256)mask));
  if constexpr (size == 8) return uint32_t(_mm256_movemask_pd((__m256d)mask));
#elif defined(__x86_64__) && MEP_VECTOR_BYTES == 16
  if constexpr (size == 1) return uint32_t(_mm_movemask_epi8((__m128i)mask));
  if constexpr (size == 4) return uint32_t(_mm_movemask_ps((__m128)mask));
  if constexpr (size == 8) return uint32_t(_mm_movemask_pd((__m128d)mask));
#elif defined(__aarch64__) && MEP_VECTOR_BYTES == 16
  if constexpr (size == 1) {
    const uint8x16_t weights = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    const uint8x16_t set = (uint8x16_t)mask & weights;
    return vaddv_u8(vget_low_u8(set)) | uint64_t{vaddv_u8(vget_high_u8(set))} << 8;
  }
  if constexpr (size == 4) return vaddvq_u32((uint32x4_t)mask & uint32x4_t{1, 2, 4, 8});
#endif
  uint64_t bits = 0;
  for (int i = 0; i < kLanesOf<V>; ++i) bits |= uint64_t(mask[i] & 1) << i;
  return bits;
}

template <class V>
MEP_INLINE bool any(V mask) {
  return to_bits(mask) != 0;
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, class V, std::size_t... Lane>
MEP_INLINE V shuffle(V a, V b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(Lane)...});
#endif
}

template <class Pick, class V>
MEP_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanesOf<V>>{});
}

template <int Step>
struct Partner {
  static constexpr int lane(int i) { return i ^ Step; }
};

// Combines all lanes, and leaves the result in each.
template <class V, class Op, int Step = kLanesOf<V> / 2>
MEP_INLINE V reduce(V v, Op op) {
  v = op(v, shuffle<Partner<Step>>(v, v));
  if constexpr (Step > 1) return reduce<V, Op, Step / 2>(v, op);
  return v;
}

template <class V>
MEP_INLINE V reduce_max(V v) {
  return reduce(v, [](V a, V b) { return max(a, b); });
}
template <class V>
MEP_INLINE V reduce_min(V v) {
  return reduce(v, [](V a, V b) { return min(a, b); });
}
template <class V>
MEP_INLINE V reduce_sum(V v) {
  return reduce(v, [](V a, V b) { return a + b; });
}

template <int Lanes, int Step, bool Upper>
struct SwapCorners {
  static constexpr int lane(int i) { return (i & Step ? Lanes + i - Step : i) + Upper * Step; }
};

// Interleaves the lower or the upper halves of each block of lanes.
template <int Lanes, int Block, bool Upper>
struct Zip {
  static constexpr int lane(int i) {
    return i % 2 * Lanes + (i & -Block) + i % Block / 2 + Upper * Block / 2;
  }
};

// Transposes a square of vectors in place. Within 16 bytes, zipping takes the fewest instructions.
template <class V, int Step = kLanesOf<V> / 2>
MEP_INLINE void transpose(V* square) {
  constexpr int lanes = kLanesOf<V>, block = 16 / sizeof(V{}[0]);
  MEP_UNROLL for (int i = 0; i < lanes; ++i) {
    if (i & Step) continue;
    const V a = square[i], b = square[i + Step];
    if constexpr (Step >= block) {
      square[i] = shuffle<SwapCorners<lanes, Step, false>>(a, b);
      square[i + Step] = shuffle<SwapCorners<lanes, Step, true>>(a, b);
    } else {
      square[i] = shuffle<Zip<lanes, block, false>>(a, b);
      square[i + Step] = shuffle<Zip<lanes, block, true>>(a, b);
    }
  }
  if constexpr (Step > 1) transpose<V, Step / 2>(square);
}

// While one of these lives, this thread rounds to nearest and takes subnormals for zero.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
  ~FlushSubnormals() { _mm_setcsr(uint32_t(saved_)); }
#else
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24) : "memory");
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif

 private:
  uint64_t saved_;
};

}  // namespace
}  // namespace mep
