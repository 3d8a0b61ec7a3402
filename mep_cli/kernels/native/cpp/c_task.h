// Checks a call to a C entry point, and turns it into a Task.
#pragma once

#include <optional>

#include "mep.h"
#include "task.h"

namespace mep {

static_assert(int(Dtype::kFloat16) == MEP_FLOAT16 && int(Dtype::kBfloat16) == MEP_BFLOAT16 &&
              int(Dtype::kFloat32) == MEP_FLOAT32 && int(Dtype::kFloat64) == MEP_FLOAT64);
static_assert(int(Norm::kL1) == MEP_L1 && int(Norm::kL2) == MEP_L2);

inline bool is_valid(const mep_call& call) {
  const auto fits = [&](const mep_operand& operand, int64_t width) {
    const bool has_rows = operand.rows == 1 || operand.rows == call.scores.rows;
    return operand.data && has_rows && operand.width == width && width > 0;
  };
  const int64_t classes = call.scores.width;
  const bool has_marks =
      call.mask.data ? fits(call.mask, classes) : fits(call.labels, call.labels.width);
  const bool is_known = call.dtype >= MEP_FLOAT16 && call.dtype <= MEP_FLOAT64 &&
                        (call.norm == MEP_L1 || call.norm == MEP_L2);
  return is_known && call.scores.rows > 0 && fits(call.scores, classes) && has_marks &&
         (!call.where.data || fits(call.where, classes)) && fits(call.margin, 1);
}

// Nothing, if the call does not keep the rules of mep.h.
inline std::optional<Task> task_of(const mep_call& call) {
  if (!is_valid(call)) return std::nullopt;
  const auto operand = [](const mep_operand& given) {
    return Operand{given.data, given.rows, given.width};
  };
  Task task{Dtype(call.dtype), Norm(call.norm), call.scores.width, call.scores.data};
  task.mask = operand(call.mask);
  task.labels = operand(call.labels);
  task.where = operand(call.where);
  task.margin = operand(call.margin);
  task.status = call.status;
  task.targets = call.targets;
  task.levels = call.levels;
  task.losses = call.losses;
  return task;
}

inline std::optional<Task> solving_task(const mep_call& call) {
  return call.status ? task_of(call) : std::nullopt;
}

inline std::optional<Task> gradient_task(const mep_call& call, const mep_operand& weights,
                                         void* gradients) {
  const bool has_weights =
      weights.data && weights.width == 1 && (weights.rows == 1 || weights.rows == call.scores.rows);
  std::optional<Task> task = task_of(call);
  if (!task || !has_weights || !gradients || !call.levels || !call.losses) return std::nullopt;
  task->weights = {weights.data, weights.rows, weights.width};
  task->gradients = gradients;
  return task;
}

}  // namespace mep
