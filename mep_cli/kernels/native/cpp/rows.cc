// The entry points of one vector path. The build compiles this file once for each.
#include "ascent.h"
#include "gradient.h"
#include "narrow.h"
#include "wide.h"

namespace mep {
namespace {

// Not inlined, so that no arithmetic can move out from under FlushSubnormals.
template <class T>
__attribute__((noinline)) bool project(const Task& task, int64_t first, int64_t last) {
  if (task.gradients) {
    if (task.norm == Norm::kL2) Gradients<T, Norm::kL2>(task, last).write(first);
    if (task.norm == Norm::kL1) Gradients<T, Norm::kL1>(task, last).write(first);
    return true;
  }
  if (task.classes <= kAcrossLimit) {
    project_narrow_rows<T>(task, first, last);
    return true;
  }
  WideRows<T> rows(task, last);
  if (rows.has_memory()) rows.project(first);
  return rows.has_memory();
}

bool project_rows(const Task& task, int64_t first, int64_t last) {
  const FlushSubnormals flushing;
  switch (task.dtype) {
    case Dtype::kFloat16:
      return project<Float16>(task, first, last);
    case Dtype::kBfloat16:
      return project<Bfloat16>(task, first, last);
    case Dtype::kFloat32:
      return project<Float32>(task, first, last);
    case Dtype::kFloat64:
      return project<Float64>(task, first, last);
  }
  return false;
}

bool ascend(const mep_ascent& state, const mep_sweep* sweep, const mep_review* review) {
  const FlushSubnormals flushing;
  Ascent ascent(state, !sweep && review->own ? review->length : 0);
  if (ascent.has_memory()) sweep ? ascent.sweep(*sweep) : ascent.review(*review);
  return ascent.has_memory();
}

}  // namespace

extern const VectorPath MEP_PATH = {MEP_NAME, project_rows, ascend};

}  // namespace mep
