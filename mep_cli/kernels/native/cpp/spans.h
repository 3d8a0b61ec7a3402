// Cuts a task's rows into spans, which threads take until none is left.
#pragma once

#include <algorithm>
#include <atomic>

#include "task.h"

namespace mep {

class Spans {
 public:
  Spans(const Task& task, ProjectRows project_rows, int64_t rows)
      : task_(task),
        project_rows_(project_rows),
        rows_(rows),
        span_rows_(rows_per_span(rows, task.classes)),
        count_((rows + span_rows_ - 1) / span_rows_) {}

  int64_t count() const { return count_; }
  bool out_of_memory() const { return out_of_memory_; }

  // True in the one thread that finishes the last span.
  bool work() {
    for (int64_t span; (span = taken_.fetch_add(1)) < count_;) {
      const int64_t first = span * span_rows_;
      if (!project_rows_(task_, first, std::min(first + span_rows_, rows_))) out_of_memory_ = true;
      if (finished_.fetch_add(1) + 1 == count_) return true;
    }
    return false;
  }

 private:
  // Spans are about equal and take a few dozen microseconds, so that threads end together.
  static int64_t rows_per_span(int64_t rows, int64_t classes) {
    constexpr int64_t kMostLanes = 16;
    const auto divide_up = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
    const int64_t entries = classes <= kAcrossLimit ? 1 << 15 : 1 << 17;
    const int64_t even = divide_up(rows, divide_up(rows * classes, entries));
    return even > kMostLanes ? divide_up(even, kMostLanes) * kMostLanes : even;
  }

  const Task task_;
  const ProjectRows project_rows_;
  const int64_t rows_, span_rows_, count_;
  std::atomic<int64_t> taken_{0}, finished_{0};
  std::atomic<bool> out_of_memory_{false};
};

}  // namespace mep
