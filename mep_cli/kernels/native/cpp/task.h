// What the numerical code is asked to do, in plain types that owe nothing to XLA.
#pragma once

#include <cstdint>
#include <string_view>

#include "mep.h"

namespace mep {

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };
enum class Norm { kL1, kL2 };

// The values of `mep_cli.rules.rows.Status`.
enum Status : uint8_t { kMeets = 0, kMoved = 1, kSkipped = 2, kInvalid = 3 };

// A row-major input. Each of its rows serves `repeat` consecutive rows of scores.
struct Operand {
  const void* data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  int64_t repeat = 1;
};

struct Task {
  Dtype dtype;
  Norm norm;
  int64_t classes;
  const void* scores;
  Operand mask;    // Bytes. Without data, `labels` names the positives.
  Operand labels;  // int32; an id below zero is padding.
  Operand where;   // Bytes. Without data, every entry takes part.
  Operand margin;  // In the working precision; NaN makes the row invalid.
  uint8_t* status;
  void* targets;  // Null if not wanted.
  void* levels;   // Null, or `LEVELS` of signature.py for each row, in the working precision.
  void* losses;   // Null, or `LOSSES` likewise.
  // If this is set, nothing is solved: `levels` and `losses` are read, and it gets the gradient of
  // each row's loss times its weight. Both are in the working precision.
  void* gradients = nullptr;
  Operand weights;
};

// Rows of up to this many entries are solved a vector of rows at a time. Each of their entries takes
// several times as long as one of a wider row.
constexpr int kAcrossLimit = 128;

// Places among a row's `levels` and `losses`, and how many each has.
enum { kLevel, kFloor, kCeiling, kLowest, kHighest, kLevels };
enum { kLoss, kDetail, kLosses };

// Projects rows [first, last) and touches no other row's output. False if memory ran out.
using ProjectRows = bool (*)(const Task& task, int64_t first, int64_t last);

// As mep_ascend_v3. False if memory ran out.
using Ascend = bool (*)(const mep_ascent& state, const mep_sweep* sweep, const mep_review* review);

// As mep_pack_v1 and mep_search_v1. False if memory ran out.
struct Searcher {
  bool (*pack)(const mep_screen& screen, int64_t first, int64_t last);
  bool (*search)(const mep_screen& screen, const mep_search& search);
};

struct VectorPath {
  const char* name;
  ProjectRows project_rows;
  Ascend ascend;
  const Searcher* searcher = nullptr;  // Null on Arm.
};

// The paths that this processor can run, fastest first, ending with a null name.
const VectorPath* vector_paths();

// All null if this processor has no path of that name.
const VectorPath& find_vector_path(std::string_view name);

}  // namespace mep
