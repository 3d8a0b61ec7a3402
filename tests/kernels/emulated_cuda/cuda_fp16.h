// float16 for cuda_runtime.h, in plain arithmetic.
#pragma once

#include <cmath>
#include <cstdint>

inline uint16_t __ushort_as_half(uint16_t bits) { return bits; }
inline uint16_t __half_as_ushort(uint16_t bits) { return bits; }

inline float __half2float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(float(fraction), -24)
                                     : std::ldexp(float(fraction + 1024), exponent - 25);
  return bits >> 15 ? -size : size;
}

// For values that float16 holds exactly, by bisection.
inline uint16_t __float2half_rn(float x) {
  uint16_t bits = 0;
  for (uint16_t bit = 1 << 14; bit; bit >>= 1) {
    if (__half2float(bits | bit) <= std::fabs(x)) bits |= bit;
  }
  return bits | std::signbit(x) << 15;
}
