// The XLA custom call: turns buffers into a Task and solves it on XLA's threads.
#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "spans.h"
#include "xla/ffi/api/ffi.h"

namespace mep {
namespace {

namespace ffi = xla::ffi;

// Whoever finishes the last span completes the call. Nobody waits, so a busy pool or a pool of one
// thread cannot hang it.
struct Run {
  std::optional<Spans> spans;
  ffi::Promise promise;

  void work() {
    if (!spans->work()) return;
    if (spans->out_of_memory()) {
      promise.SetError(ffi::Error(ffi::ErrorCode::kResourceExhausted, "mep: out of memory"));
    } else {
      promise.SetAvailable();
    }
  }
};

std::optional<Dtype> dtype_of(ffi::DataType type) {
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
Operand operand_of(const ffi::AnyBuffer& buffer, int64_t score_rows) {
  const int64_t width = buffer.dimensions().back();
  if (width == 0) return {};
  const int64_t rows = buffer.element_count() / width;
  return {buffer.untyped_data(), rows, width, score_rows / rows};
}

void* wanted(ffi::Result<ffi::AnyBuffer>& result) {
  return result->element_count() ? result->untyped_data() : nullptr;
}

// An output this large is mapped afresh for each call, and faulting it in 4 kB at a time would take
// several times as long as the projection. NumPy gives its large arrays the same advice.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 1 << 21;
  if (bytes < 16 * kHugePage) return;
  const uintptr_t first = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), ((uintptr_t(data) + bytes) & -kHugePage) - first,
          MADV_HUGEPAGE);
#endif
}

ffi::Future Project(ffi::ThreadPool pool, ffi::AnyBuffer scores, ffi::AnyBuffer marks,
                    ffi::AnyBuffer where, ffi::AnyBuffer margin, std::string_view norm,
                    std::string_view path, ffi::Result<ffi::AnyBuffer> status,
                    ffi::Result<ffi::AnyBuffer> targets, ffi::Result<ffi::AnyBuffer> levels,
                    ffi::Result<ffi::AnyBuffer> losses) {
  const auto run = std::make_shared<Run>();
  ffi::Future future(run->promise);
  const ProjectRows project_rows = find_vector_path(path);
  const auto dtype = dtype_of(scores.element_type());
  if (!project_rows || !dtype) {
    run->promise.SetError(ffi::Error::InvalidArgument("mep: no such vector path or dtype here"));
    return future;
  }
  const int64_t rows = status->element_count(), classes = scores.dimensions().back();
  if (scores.element_count() == 0) {
    std::fill_n(status->typed_data<uint8_t>(), rows, kSkipped);
    run->promise.SetAvailable();
    return future;
  }

  Task task{};
  task.dtype = *dtype;
  task.norm = norm == "l1" ? Norm::kL1 : Norm::kL2;
  task.classes = classes;
  task.scores = scores.untyped_data();
  (marks.element_type() == ffi::PRED ? task.mask : task.labels) = operand_of(marks, rows);
  task.where = operand_of(where, rows);
  task.margin = operand_of(margin, rows);
  task.status = status->typed_data<uint8_t>();
  task.targets = wanted(targets);
  ask_for_huge_pages(task.targets, targets->size_bytes());
  task.levels = wanted(levels);
  task.losses = wanted(losses);

  const int64_t spans = run->spans.emplace(task, project_rows, rows).count();
  for (int64_t helpers = std::min(pool.num_threads(), spans) - 1; helpers > 0; --helpers) {
    pool.Schedule([run] { run->work(); });
  }
  run->work();
  return future;
}

}  // namespace
}  // namespace mep

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(mep_project_v2, mep::Project,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Attr<std::string_view>("norm")
                                  .Attr<std::string_view>("path")
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>());

#pragma GCC visibility pop
