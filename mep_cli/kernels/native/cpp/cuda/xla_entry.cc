// The XLA custom call on a GPU. It takes the buffers of the one for CPUs.
#include <string>

#include "../xla_task.h"
#include "launch.h"

namespace mep::gpu {
namespace {

ffi::Error Project(void* stream, ffi::AnyBuffer scores, ffi::AnyBuffer marks, ffi::AnyBuffer where,
                   ffi::AnyBuffer margin, std::string_view norm, ffi::Result<ffi::AnyBuffer> status,
                   ffi::Result<ffi::AnyBuffer> targets, ffi::Result<ffi::AnyBuffer> levels,
                   ffi::Result<ffi::AnyBuffer> losses) {
  const auto task = task_of(scores, marks, where, margin, norm, status, targets, levels, losses);
  if (!task) return ffi::Error::InvalidArgument("mep: the scores are empty, or are not floats");
  const char* error = launch(*task, status->element_count(), stream);
  return error ? ffi::Error::Internal(std::string("mep: ") + error) : ffi::Error::Success();
}

}  // namespace
}  // namespace mep::gpu

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(mep_cuda_project_v1, mep::gpu::Project,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<void*>>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Attr<std::string_view>("norm")
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop
