// The plain C entry point: solves a call on the caller's threads or on its own.
#include <exception>
#include <thread>
#include <vector>

#include "c_task.h"
#include "spans.h"

namespace mep {
namespace {

// Starting a thread costs about as much as one span.
constexpr int64_t kLeastSpansPerThread = 2;

// We keep no pool, since a forked child would inherit its queue but not its threads.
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

const VectorPath& path_named(const char* name) {
  return name ? find_vector_path(name) : *vector_paths();
}

const Searcher* searcher_for(const mep_screen* screen, const char* vector_path) {
  const bool fits = screen && screen->classes > 0 && screen->width > 0 && screen->width <= MEP_WIDEST;
  return fits ? path_named(vector_path).searcher : nullptr;
}

int run(const mep_call& call, const std::optional<Task>& task, const char* vector_path,
        int threads, mep_pool pool) {
  const ProjectRows project_rows = path_named(vector_path).project_rows;
  if (project_rows && call.scores.rows == 0) return MEP_DONE;
  if (!project_rows || !task) return MEP_BAD_CALL;
  Spans spans(*task, project_rows, call.scores.rows);
  if (pool && threads > 1 && spans.count() > 1) {
    // All are asked for, since OpenMP would end the others and start them again for its next job.
    pool([](void* spans) { static_cast<Spans*>(spans)->work(); }, &spans, threads, 0);
  } else {
    work_together(spans, std::min<int64_t>(threads, spans.count() / kLeastSpansPerThread));
  }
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
  return mep_solve_v2(call, vector_path, threads, nullptr);
}

int mep_solve_v2(const mep_call* call, const char* vector_path, int threads, mep_pool pool) {
  if (!call) return MEP_BAD_CALL;
  return mep::run(*call, mep::solving_task(*call), vector_path, threads, pool);
}

int mep_gradient_v1(const mep_call* call, const mep_operand* weights, void* gradients,
                    const char* vector_path, int threads, mep_pool pool) {
  if (!call || !weights) return MEP_BAD_CALL;
  return mep::run(*call, mep::gradient_task(*call, *weights, gradients), vector_path, threads, pool);
}

int mep_ascend_v3(const mep_ascent* state, const mep_sweep* sweep, const mep_review* review,
                  const char* vector_path) {
  const mep::Ascend ascend = mep::path_named(vector_path).ascend;
  if (!ascend || !state || !(sweep || review)) return MEP_BAD_CALL;
  if (state->stride < state->width || state->stride % MEP_HEAD_PADDING) return MEP_BAD_CALL;
  return ascend(*state, sweep, review) ? MEP_DONE : MEP_OUT_OF_MEMORY;
}

int mep_pack_v1(const mep_screen* screen, int64_t first, int64_t last, const char* vector_path) {
  const mep::Searcher* searcher = mep::searcher_for(screen, vector_path);
  if (!searcher || first < 0 || first % MEP_PANEL || last > screen->classes) return MEP_BAD_CALL;
  return searcher->pack(*screen, first, last) ? MEP_DONE : MEP_OUT_OF_MEMORY;
}

int mep_search_v1(const mep_screen* screen, const mep_search* search, const char* vector_path) {
  const mep::Searcher* searcher = mep::searcher_for(screen, vector_path);
  if (!searcher || !search || search->rows < 1 || search->length < 1) return MEP_BAD_CALL;
  if (screen->sharpness && (search->lowest || search->starts[search->rows])) return MEP_BAD_CALL;
  return searcher->search(*screen, *search) ? MEP_DONE : MEP_OUT_OF_MEMORY;
}
