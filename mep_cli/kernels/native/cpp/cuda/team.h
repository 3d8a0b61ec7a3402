// The threads that share a row: a whole block for a wide one, or part of a warp for a narrow one.
//
// Teams of one warp go through `any` and `combine` together. So one that has nothing left to do
// must still follow the others' loops.
#pragma once

#include "numbers.h"

namespace mep::gpu {

constexpr int kWarp = 32;
constexpr int kLargestTeam = 256;

struct Team {
  int bits;  // It has 2^bits members. If that is more than a warp, it is the block's size.
  int size;
  int member;
  int64_t row;

  MEP_DEVICE explicit Team(int bits)
      : bits(bits),
        size(1 << bits),
        member(threadIdx.x & (size - 1)),
        row((int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> bits) {}

  // Whether this team or another in its warp says so. All members of a team must agree.
  static MEP_DEVICE bool any(bool says_so) { return __any_sync(kAll, says_so); }

  // Gives each member the `Part::join` of all their parts, in a fixed order.
  template <class Part>
  MEP_DEVICE Part combine(Part part) const {
    part = across(min(size, kWarp), part);
    if (size <= kWarp) return part;
    __shared__ Part of_warps[kLargestTeam / kWarp];
    const int warps = size / kWarp;
    if (member % kWarp == 0) of_warps[member / kWarp] = part;
    __syncthreads();
    part = of_warps[member & (warps - 1)];
    __syncthreads();
    return across(warps, part);
  }

 private:
  static constexpr unsigned kAll = 0xffffffff;

  template <class Part>
  static MEP_DEVICE Part across(int lanes, Part part) {
    struct Words {
      uint32_t each[sizeof(Part) / 4];
    };
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      auto words = bit_cast<Words>(part);
#pragma unroll
      for (uint32_t& word : words.each) word = __shfl_xor_sync(kAll, word, distance);
      part = part.join(bit_cast<Part>(words));
    }
    return part;
  }
};

}  // namespace mep::gpu
