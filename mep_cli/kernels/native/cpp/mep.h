/* The native kernel's plain C entry points. `c_entry.py` and `heads/native.py` mirror these types. */
#ifndef MEP_H
#define MEP_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MEP_FLOAT16, MEP_BFLOAT16, MEP_FLOAT32, MEP_FLOAT64 };
enum { MEP_L1, MEP_L2 };
enum { MEP_DONE, MEP_BAD_CALL, MEP_OUT_OF_MEMORY };

/* A row-major matrix. It has a row for each row of scores, or one row for all. */
typedef struct {
  const void* data;
  int64_t rows;
  int64_t width;
} mep_operand;

/* "Working precision" is double for float64 scores, and float for the others. */
typedef struct {
  int32_t dtype;
  int32_t norm;
  mep_operand scores;
  mep_operand mask; /* Bytes, as wide as the scores. Without data, `labels` names the positives. */
  mep_operand labels; /* int32, at least one a row; an id below zero is padding. */
  mep_operand where;  /* Bytes, as wide as the scores. Without data, every entry takes part. */
  mep_operand margin; /* One a row, in the working precision; NaN makes the row invalid. */
  uint8_t* status;    /* One a row. */
  /* Each of these may be null. `Solution` in signature.py says what they hold. */
  void* targets; /* Like the scores, which it must not overlap. */
  void* levels;  /* `LEVELS` for each row, in the working precision. */
  void* losses;  /* `LOSSES` for each row, in the working precision. */
} mep_call;

enum { MEP_HEAD_PADDING = 16 };

/* A linear head that is being fitted. `Ascent` in heads/ascent.py says what these hold. */
typedef struct {
  const float* embeddings; /* A matrix of this `width`. */
  const float* centre;
  const float* scale; /* One for each column, like the centre. */
  float* weights; /* `stride` for each class: the width, with zeros up to a multiple of the padding. */
  float* biases;
  /* One of each for each row. */
  const int64_t* places;
  const float* softness;
  const float* margins;
  const int32_t* positives;
  const int64_t* starts; /* With one more, where the last list ends. */
  /* The lists, end to end. */
  int32_t* ids;
  float* duals;
  int64_t width, stride, classes;
  float constant, penalty;
} mep_ascent;

/* A step for each of some rows. */
typedef struct {
  const int64_t* order;
  float* residuals; /* One for each step. */
  int64_t count;
  float relaxation;
} mep_sweep;

/* New lists for `count` rows from `first` on, whose scores are `products` plus `biases`. */
typedef struct {
  const float* products;
  const float* biases;
  /* One of each for each of these rows. */
  float* leads;
  float* losses;
  float* conjugates;
  int32_t* sizes;
  /* A list needs at most twice its old size, plus `room`. */
  int32_t* ids;
  float* duals;
  int64_t first, count, room;
  float slack;
} mep_review;

#pragma GCC visibility push(default)

/* The name of the index-th fastest vector path of this processor; null after the last. */
const char* mep_vector_path(int index);

/* Solves the rows on at most `threads` threads, the caller's included. `vector_path` is a name
 * from mep_vector_path, or null for the fastest.
 *
 * The threads end before it returns, and it keeps no state. So any number of threads may call it
 * at once, and so may a child after fork(). */
int mep_solve_v1(const mep_call* call, const char* vector_path, int threads);

/* Calls work(data) on each of `threads` threads, and waits for them. OpenMP's GOMP_parallel is such
 * a function; `flags` is always 0. */
typedef void (*mep_pool)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

/* The same, but on the caller's `pool` if that is not null. A program that has one should give it:
 * its threads spin between jobs, and so would take the cores from threads of ours. */
int mep_solve_v2(const mep_call* call, const char* vector_path, int threads, mep_pool pool);

/* Writes the gradient of each row's loss in its scores, times that row's weight. `call` is one that
 * either has filled with `levels` and `losses`; its `status` and `targets` are not used.
 * `weights` has one a row, and `gradients` is shaped like the scores; both are in the working
 * precision. The rest is as for mep_solve_v2. */
int mep_gradient_v1(const mep_call* call, const mep_operand* weights, void* gradients,
                    const char* vector_path, int threads, mep_pool pool);

/* Does the `sweep` or, if that is null, the `review`, on the caller's thread. It trusts the ids,
 * the places and the sizes that it is given. */
int mep_ascend_v2(const mep_ascent* state, const mep_sweep* sweep, const mep_review* review,
                  const char* vector_path);

/* The rest is in the CUDA library. Each returns null, or words for what went wrong. */

/* Whether the kernels can run on a device. */
const char* mep_cuda_check_v1(int device);

/* As above, on that device's memory. They make it the thread's current device, put the work on
 * `stream`, which is a cudaStream_t, and do not wait for it. */
const char* mep_cuda_solve_v1(const mep_call* call, int device, void* stream);
const char* mep_cuda_gradient_v1(const mep_call* call, const mep_operand* weights, void* gradients,
                                 int device, void* stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
