// The plain C entry point: checks a call, and solves it on threads of its own.
#include <exception>
#include <thread>
#include <vector>

#include "mep.h"
#include "spans.h"

namespace mep {
namespace {

static_assert(int(Dtype::kFloat16) == MEP_FLOAT16 && int(Dtype::kBfloat16) == MEP_BFLOAT16 &&
              int(Dtype::kFloat32) == MEP_FLOAT32 && int(Dtype::kFloat64) == MEP_FLOAT64);
static_assert(int(Norm::kL1) == MEP_L1 && int(Norm::kL2) == MEP_L2);

// Starting a thread costs about as much as one span.
constexpr int64_t kLeastSpansPerThread = 2;

bool is_valid(const mep_call& call) {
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

Task task_of(const mep_call& call) {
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

// There is no pool, since a forked child would inherit its queue but not its threads.
void work_together(Spans& spans, int64_t threads) {
  std::vector<std::thread> helpers;
  try {
    for (; threads > 1; --threads) helpers.emplace_back([&spans] { spans.work(); });
  } catch (const std::exception&) {
    // The system has no more threads to give, so those that did start do all the work.
  }
  spans.work();
  for (std::thread& helper : helpers) helper.join();
}

int run(const mep_call& call, const Task& task, bool has_outputs, const char* vector_path,
        int threads) {
  const ProjectRows project_rows = find_vector_path(vector_path ? vector_path : mep_vector_path(0));
  if (project_rows && call.scores.rows == 0) return MEP_DONE;
  if (!project_rows || !is_valid(call) || !has_outputs) return MEP_BAD_CALL;
  Spans spans(task, project_rows, call.scores.rows);
  work_together(spans, std::min<int64_t>(threads, spans.count() / kLeastSpansPerThread));
  return spans.out_of_memory() ? MEP_OUT_OF_MEMORY : MEP_DONE;
}

}  // namespace
}  // namespace mep

const char* mep_vector_path(int index) {
  const mep::VectorPath* path = mep::vector_paths();
  for (; path->name && index != 0; --index) ++path;
  return path->name;
}

int mep_solve_v1(const mep_call* call, const char* vector_path, int threads) {
  if (!call) return MEP_BAD_CALL;
  return mep::run(*call, mep::task_of(*call), call->status, vector_path, threads);
}

int mep_gradient_v1(const mep_call* call, const mep_operand* weights, void* gradients,
                    const char* vector_path, int threads) {
  if (!call || !weights) return MEP_BAD_CALL;
  mep::Task task = mep::task_of(*call);
  task.weights = {weights->data, weights->rows, weights->width};
  task.gradients = gradients;
  const bool has_weights = weights->data && weights->width == 1 &&
                           (weights->rows == 1 || weights->rows == call->scores.rows);
  const bool is_whole = has_weights && gradients && call->levels && call->losses;
  return mep::run(*call, task, is_whole, vector_path, threads);
}
