// Turns the buffers of an XLA custom call into a Task.
#pragma once

#include <optional>
#include <string_view>

#include "task.h"
#include "xla/ffi/api/ffi.h"

namespace mep {

namespace ffi = xla::ffi;

inline std::optional<Dtype> dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F64:
      return Dtype::kFloat64;
    default:
      return std::nullopt;
  }
}

// An operand whose last axis is empty stands for an absent one.
inline Operand operand_of(const ffi::AnyBuffer& buffer, int64_t score_rows) {
  const int64_t width = buffer.dimensions().back();
  if (width == 0) return {};
  const int64_t rows = buffer.element_count() / width;
  return {buffer.untyped_data(), rows, width, score_rows / rows};
}

inline void* wanted(ffi::Result<ffi::AnyBuffer>& result) {
  return result->element_count() ? result->untyped_data() : nullptr;
}

// Nothing, if the scores have no entries or are not floats.
inline std::optional<Task> task_of(ffi::AnyBuffer scores, ffi::AnyBuffer marks,
                                   ffi::AnyBuffer where, ffi::AnyBuffer margin,
                                   std::string_view norm, ffi::Result<ffi::AnyBuffer> status,
                                   ffi::Result<ffi::AnyBuffer> targets,
                                   ffi::Result<ffi::AnyBuffer> levels,
                                   ffi::Result<ffi::AnyBuffer> losses) {
  const auto dtype = dtype_of(scores.element_type());
  if (!dtype || scores.element_count() == 0) return std::nullopt;
  const int64_t rows = status->element_count();
  Task task{};
  task.dtype = *dtype;
  task.norm = norm == "l1" ? Norm::kL1 : Norm::kL2;
  task.classes = scores.dimensions().back();
  task.scores = scores.untyped_data();
  (marks.element_type() == ffi::PRED ? task.mask : task.labels) = operand_of(marks, rows);
  task.where = operand_of(where, rows);
  task.margin = operand_of(margin, rows);
  task.status = status->typed_data<uint8_t>();
  task.targets = wanted(targets);
  task.levels = wanted(levels);
  task.losses = wanted(losses);
  return task;
}

}  // namespace mep
