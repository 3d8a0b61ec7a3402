// As much of CUDA as our kernels use, on a CPU, so that any machine can check their logic.
//
// The threads of a block are coroutines. Each runs to its next shuffle, vote or barrier, and then
// the next one does. A real GPU promises less, so this finds no missing barrier.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using std::abs, std::ceil, std::fabs, std::floor, std::fmax, std::fmin, std::max, std::min;

struct dim3 {
  dim3(unsigned x = 0) : x(x) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulated {

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  bool is_done;
  uint32_t offered;
};

inline std::vector<Thread> threads;
inline ucontext_t scheduler;
inline std::function<void()> kernel;

inline void let_others_run() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

inline void run_block() {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.context.uc_link = &scheduler;
    thread.is_done = false;
    makecontext(&thread.context, [] { kernel(), threads[threadIdx.x].is_done = true; }, 0);
  }
  for (size_t done = 0; done < threads.size();) {
    for (threadIdx.x = 0; threadIdx.x < threads.size(); ++threadIdx.x) {
      if (threads[threadIdx.x].is_done) continue;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
      done += threads[threadIdx.x].is_done;
    }
  }
}

// Offers a word to the warp, and returns the OR of those of the lanes `threadIdx ^ [first, last]`.
inline uint32_t exchange(uint32_t word, unsigned first, unsigned last) {
  threads[threadIdx.x].offered = word;
  let_others_run();
  uint32_t found = 0;
  for (unsigned lane = first; lane <= last; ++lane) {
    if (threads[threadIdx.x ^ lane].is_done) std::abort();  // The warp has not kept step.
    found |= threads[threadIdx.x ^ lane].offered;
  }
  let_others_run();
  return found;
}

}  // namespace emulated

inline void __syncthreads() { emulated::let_others_run(); }
inline bool __any_sync(unsigned, bool flag) { return emulated::exchange(flag, 0, 31); }
inline uint32_t __shfl_xor_sync(unsigned, uint32_t word, int distance) {
  return emulated::exchange(word, distance, distance);
}
inline int __ffs(unsigned word) { return __builtin_ffs(word); }

enum cudaError_t { cudaSuccess };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class A, class B, class C>
cudaError_t cudaLaunchKernel(void (*kernel)(A, B, C), dim3 blocks, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  emulated::kernel = [=] { kernel(*(A*)arguments[0], *(B*)arguments[1], *(C*)arguments[2]); };
  emulated::threads.resize((blockDim = block).x);
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) emulated::run_block();
  return cudaSuccess;
}
