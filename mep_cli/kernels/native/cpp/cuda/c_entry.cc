// The plain C entry points of the CUDA kernels.
#include <system_error>
#include <thread>

#include "../c_task.h"
#include "launch.h"

namespace mep::gpu {
namespace {

constexpr const char* kBadCall = "the call does not keep the rules of mep.h";

const char* run(const mep_call& call, const std::optional<Task>& task, int device, void* stream) {
  if (call.scores.rows == 0) return nullptr;
  if (!task) return kBadCall;
  if (const char* error = use_device(device)) return error;
  return launch(*task, call.scores.rows, stream);
}

}  // namespace
}  // namespace mep::gpu

using namespace mep::gpu;

const char* mep_cuda_check_v1(int device) {
  const char* error = nullptr;
  try {
    // A thread of its own leaves the caller's current device as it is.
    std::thread([&] {
      error = use_device(device);
      if (!error) error = why_not_runnable();
    }).join();
  } catch (const std::system_error&) {
    return "no thread could be started";
  }
  return error;
}

const char* mep_cuda_solve_v1(const mep_call* call, int device, void* stream) {
  return call ? run(*call, mep::solving_task(*call), device, stream) : kBadCall;
}

const char* mep_cuda_gradient_v1(const mep_call* call, const mep_operand* weights, void* gradients,
                                 int device, void* stream) {
  if (!call || !weights) return kBadCall;
  return run(*call, mep::gradient_task(*call, *weights, gradients), device, stream);
}
