// The way from the host's code into the CUDA kernels.
#pragma once

#include "../task.h"

namespace mep::gpu {

// Each returns null, or CUDA's words for what went wrong.

// Makes a device the calling thread's current one.
const char* use_device(int device);

// Whether the kernels were built for the current device and its driver.
const char* why_not_runnable();

// Puts the task on a stream of the current device, whose memory it must point to. It does not wait.
const char* launch(const Task& task, int64_t rows, void* stream);

}  // namespace mep::gpu
