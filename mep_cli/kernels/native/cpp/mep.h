/* The native kernel's plain C entry points. Python mirrors these types where it calls them. */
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

/* New lists for `count` of the rows. */
typedef struct {
  const int64_t* rows;
  const float* scores; /* `length` for each of these rows. */
  /* For whole rows, these are added to the scores, and the next three are null. */
  const float* biases;
  /* Or else the scores are a row's highest outside its list, padded with -inf. */
  const int32_t* others; /* Their classes. */
  const float* own;      /* The scores of those lists, end to end. */
  const float* bars;     /* For each row: no class that is left out is higher. */
  /* One of each for each of these rows. */
  float* leads;
  float* losses;
  float* conjugates;
  int32_t* sizes;
  /* A list needs at most twice its old size, plus `room`. */
  int32_t* ids;
  float* duals;
  int64_t count, length, room;
  float slack;
} mep_review;

enum {
  MEP_PANEL = 48,        /* Classes are packed so many at a time. */
  MEP_EXACT_COST = 16,   /* An exact score takes about as long as screening so many classes. */
  MEP_WIDEST = 1 << 15   /* Beyond this width, the bound does not hold. */
};

/* Some classes, and their integers. Any finite centres, and any balance from 2^-20 to 2^20 in size,
 * give the same answers. Good ones save exact scores. */
typedef struct {
  const float* vectors; /* A matrix of this `width`. */
  const float* bias;    /* It may be null. -inf rules a class out. */
  /* One of each for each dimension. Rows are multiplied with the balance, and classes divided. */
  const float* row_centre;
  const float* class_centre;
  const float* balance;
  /* Aligned to 64 bytes, with 2 * width + 24 for each class, up to a multiple of MEP_PANEL. */
  void* packed;
  int64_t width, classes;
  int64_t first; /* The id of the first of these classes. */
  /* Unless it is 0, the integers have 16 bits on any processor, and searches sum their `tails`.
   * Such a search can name no class, and has no `lowest`. */
  float sharpness;
} mep_screen;

/* Each row's `length` highest scores, of the classes that it does not name and that are not ruled
 * out. The results are read too, so that a search can go on with classes of higher ids. */
typedef struct {
  const float* embeddings;
  const int64_t* starts; /* Of each row's named classes, with one more where the last end. */
  const int32_t* named;
  float* own; /* Their scores. */
  /* `length` of each for each row, by rising id. Of equal scores, the first is the higher. */
  int32_t* ids;
  float* scores;
  /* One of each for each row. */
  int32_t* sizes; /* How many it has found. From 0. */
  float* bars;    /* No class left out is higher. From -inf or a floor. +inf if it is given up. */
  /* Each class adds 1 and each exact score takes MEP_EXACT_COST. Below 0, the row is given up. */
  int64_t* credits;
  float* errors; /* How far rounding to integers can have moved a score. From 0. */
  /* The sum of 2^((score - bar) * sharpness) over those left out, by their integer scores. From 0. */
  double* tails;
  float* lowest; /* No score is lower. From +inf. It may be null. */
  int64_t rows, length;
} mep_search;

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
int mep_ascend_v3(const mep_ascent* state, const mep_sweep* sweep, const mep_review* review,
                  const char* vector_path);

/* Fills `packed` for classes [first, last) of the screen's, where `first` is a multiple of MEP_PANEL.
 * Like mep_search_v1 it runs on the caller's thread, and only on x86-64. */
int mep_pack_v1(const mep_screen* screen, int64_t first, int64_t last, const char* vector_path);

/* The screen must have been packed for the same vector path. */
int mep_search_v1(const mep_screen* screen, const mep_search* search, const char* vector_path);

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
