// Runs every vector path under the sanitizers, on odd widths and on unaligned buffers that end
// where their data does. All paths must give the same bytes, and so must any number of threads.
// `.ci/run` builds and runs it.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "mep.h"
#include "task.h"

namespace mep {
extern const VectorPath path_emulated64;
}

namespace {

std::mt19937_64 random_bits(0);

struct Buffer {
  explicit Buffer(size_t size) : size(size), memory(new uint8_t[size + 1]()) {}
  uint8_t* data() const { return memory.get() + 1; }
  template <class T>
  void set(size_t index, T value) {
    std::memcpy(data() + index * sizeof value, &value, sizeof value);
  }
  bool operator==(const Buffer& other) const { return !std::memcmp(data(), other.data(), size); }

  size_t size;
  std::unique_ptr<uint8_t[]> memory;
};

// Kinds of row: smooth, tied, all equal, and any finite bits with a rare NaN or infinity.
void fill_row(Buffer& scores, size_t item, int64_t first, int64_t n, mep::Dtype dtype) {
  const int kind = random_bits() % 4;
  std::normal_distribution<float> normal;
  for (int64_t i = first; i < first + n; ++i) {
    const float value = kind == 0   ? normal(random_bits)
                        : kind == 1 ? std::round(normal(random_bits))
                                    : 1;
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    if (dtype == mep::Dtype::kFloat64) scores.set(i, double(value));
    if (dtype == mep::Dtype::kFloat32) scores.set(i, value);
    if (item == 2) scores.set(i, uint16_t(bits >> 16));
    if (kind == 3) {
      bits = random_bits();
      if (random_bits() % n) bits &= ~(uint64_t{1} << (8 * item - 3));
      std::memcpy(scores.data() + i * item, &bits, item);
    }
  }
}

bool paths_agree(mep::Dtype dtype, mep::Norm norm, int64_t n, int variant, int64_t& moved) {
  const size_t item = dtype == mep::Dtype::kFloat64 ? 8 : dtype == mep::Dtype::kFloat32 ? 4 : 2;
  const size_t work = item == 8 ? 8 : 4;
  const int64_t rows = 1 + random_bits() % 37, ids = 3;
  Buffer scores(rows * n * item), mask(rows * n), where(rows * n), labels(rows * ids * 4),
      margin(rows * work);
  for (int64_t r = 0; r < rows; ++r) {
    fill_row(scores, item, r * n, n, dtype);
    const uint64_t one_in = random_bits() % 2 ? n : 1 + random_bits() % 20;
    for (int64_t i = r * n; i < (r + 1) * n; ++i) {
      mask.set<uint8_t>(i, random_bits() % one_in == 0);
      where.set<uint8_t>(i, random_bits() % 8 != 0);
    }
    for (int i = 0; i < ids; ++i) labels.set<int32_t>(r * ids + i, random_bits() % (n + 3) - 2);
    work == 8 ? margin.set(r, 0.3 * (r % 4)) : margin.set(r, 0.3f * (r % 4));
  }

  mep::Task task{dtype, norm, n, scores.data()};
  if (variant & 1) task.labels = {labels.data(), rows, ids, 1};
  if (!(variant & 1)) task.mask = {mask.data(), rows, n, 1};
  if (variant & 2) task.where = {where.data(), rows, n, 1};
  task.margin = {margin.data(), rows, 1, 1};

  std::vector<mep::ProjectRows> paths = {mep::path_emulated64.project_rows};
  for (auto* path = mep::vector_paths(); path->name; ++path) paths.push_back(path->project_rows);
  std::vector<Buffer> first;
  for (const auto path : paths) {
    std::vector<Buffer> results;
    for (const size_t size : {size_t(rows), scores.size, rows * 5 * work})
      results.emplace_back(size);
    task.status = results[0].data();
    task.targets = variant & 4 ? nullptr : results[1].data();
    task.levels = results[2].data();
    const Buffer losses(rows * 2 * work);  // Their last bits may differ by path.
    task.losses = variant & 4 ? losses.data() : nullptr;
    // The later span goes first, so that a write past the end of the earlier one would show.
    const int64_t split = random_bits() % (rows + 1);
    if (!path(task, split, rows) || !path(task, 0, split)) return false;
    if (task.losses) {  // The margins stand in for weights.
      const Buffer gradients(rows * n * work);
      mep::Task backward = task;
      backward.gradients = gradients.data();
      backward.weights = task.margin;
      if (!path(backward, split, rows) || !path(backward, 0, split)) return false;
    }
    for (int64_t r = 0; r < rows; ++r) moved += task.status[r] == mep::kMoved;
    if (!first.empty() && !(first == results)) return false;
    first = std::move(results);
  }
  return true;
}

// Rounds of a review and sweeps, with lists in buffers of just the size that mep.h asks for. The
// duality gap must close, which it cannot if a list lacks a class or a step is wrong.
bool ascent_converges(mep::Ascend ascend, int64_t classes, int64_t width) {
  constexpr int64_t kRows = 40, kRoom = 2;
  const int64_t stride = (width + MEP_HEAD_PADDING - 1) / MEP_HEAD_PADDING * MEP_HEAD_PADDING;
  std::normal_distribution<float> normal(0, 1 / std::sqrt(float(width)));
  std::vector<float> x(kRows * width), centre(width), weights(classes * stride), biases(classes),
      ones(kRows, 1), duals, products(kRows * classes), leads(kRows), losses(kRows), rest(kRows);
  std::vector<int64_t> rows, starts{0};
  std::vector<int32_t> positives, ids, sizes(kRows);
  for (float& value : x) value = normal(random_bits);
  std::vector<float> given(x.size()), scale(width);
  for (int64_t j = 0; j < width; ++j) scale[j] = float(1 + j % 5);
  for (int64_t i = 0; i < kRows * width; ++i) given[i] = x[i] / scale[i % width];
  for (int64_t r = 0; r < kRows; ++r) {
    rows.push_back(r);
    positives.push_back(r % 3 ? 1 : r % 9 ? 2 : int32_t(classes));
    for (int k = 0; k < positives[r]; ++k) ids.push_back(int32_t((r + k) % classes));
    starts.push_back(ids.size());
  }
  duals.resize(ids.size());
  for (int round = 0; round < 20; ++round) {
    for (int64_t i = 0; i < kRows * classes; ++i) {
      const float* row = &x[i / classes * width];
      products[i] = std::inner_product(row, row + width, &weights[i % classes * stride], 0.f);
    }
    mep_ascent state{given.data(), centre.data(), scale.data(), weights.data(),   biases.data(),
                     rows.data(),  ones.data(),   ones.data(),  positives.data(), starts.data(),
                     ids.data(),   duals.data(),  width,        stride,           classes, 1, 1};
    std::vector<int32_t> new_ids(2 * ids.size() + kRoom * kRows);
    std::vector<float> new_duals(new_ids.size());
    const mep_review review{products.data(), biases.data(), leads.data(),   losses.data(),
                            rest.data(),     sizes.data(),  new_ids.data(), new_duals.data(),
                            0,               kRows,         kRoom,          0.3f};
    if (!ascend(state, nullptr, &review)) return false;
    const float loss = std::accumulate(losses.begin(), losses.end(), 0.f);
    if (std::abs(std::accumulate(rest.begin(), rest.end(), loss)) < 1e-3 * loss) return round > 0;
    std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
    ids = std::vector<int32_t>(new_ids.begin(), new_ids.begin() + starts.back());
    duals = std::vector<float>(new_duals.begin(), new_duals.begin() + starts.back());
    state.ids = ids.data();
    state.duals = duals.data();
    for (int turn = 0; turn < 5; ++turn) {
      const mep_sweep sweep{rows.data(), rest.data(), kRows, 1};
      if (!ascend(state, &sweep, nullptr)) return false;
    }
  }
  return false;
}

// The C entry point, on enough rows for every thread, from several callers and from a forked child.
bool threads_agree(int64_t n) {
  const int64_t rows = 2'000'000 / n + 3;
  Buffer scores(rows * n * 4), labels(rows * 4);
  for (int64_t r = 0; r < rows; ++r) {
    fill_row(scores, 4, r * n, n, mep::Dtype::kFloat32);
    labels.set<int32_t>(r, random_bits() % n);
  }
  const float margin = 0.3f;
  const auto solve = [&](int threads) {
    std::vector<Buffer> results;
    results.emplace_back(rows);
    results.emplace_back(scores.size);
    mep_call call{MEP_FLOAT32, MEP_L2, {scores.data(), rows, n}};
    call.labels = {labels.data(), rows, 1};
    call.margin = {&margin, 1, 1};
    call.status = results[0].data();
    call.targets = results[1].data();
    if (mep_solve_v1(&call, nullptr, threads) != MEP_DONE) results.clear();
    return results;
  };
  const auto alone = solve(1);
  std::atomic<bool> agree{!alone.empty() && !mep_vector_path(99) && !mep_vector_path(-1)};
  std::vector<std::thread> callers;
  for (const int threads : {2, 3, 64}) {
    callers.emplace_back([&, threads] {
      if (solve(threads) != alone) agree = false;
    });
  }
  for (std::thread& caller : callers) caller.join();

  const pid_t child = fork();
  if (child == 0) _exit(solve(4) != alone);
  int status = -1;
  waitpid(child, &status, 0);
  return agree && status == 0;
}

}  // namespace

int main() {
  int passed = 0, failed = 0;
  for (const int64_t n : {3, 100, 1001, 200'000}) {
    const bool ok = threads_agree(n);
    if (!ok) std::printf("threads differ: width %d\n", int(n));
    ++(ok ? passed : failed);
  }
  std::vector<mep::Ascend> ascents = {mep::path_emulated64.ascend};
  for (auto* path = mep::vector_paths(); path->name; ++path) ascents.push_back(path->ascend);
  for (const mep::Ascend ascend : ascents) {
    for (const int64_t classes : {2, 15, 16, 17, 63, 64, 65, 130}) {
      for (const int64_t width : {1, 7, 16, 33, 200}) {
        const bool ok = ascent_converges(ascend, classes, width);
        if (!ok) std::printf("no ascent: %d classes, width %d\n", int(classes), int(width));
        ++(ok ? passed : failed);
      }
    }
  }
  int64_t moved = 0;
  for (const int64_t n : {1,  2,   3,   5,   7,   8,   9,   15,  17,   31,   33,   63,   64,
                          65, 127, 128, 129, 191, 192, 193, 511, 1001, 1025, 4095, 4097, 9001}) {
    for (int dtype = 0; dtype < 4; ++dtype) {
      for (int variant = 0; variant < 16; ++variant) {
        const bool ok = paths_agree(mep::Dtype(dtype), mep::Norm(variant / 8), n, variant, moved);
        if (!ok)
          std::printf("paths differ: width %d, dtype %d, variant %d\n", int(n), dtype, variant);
        ++(ok ? passed : failed);
      }
    }
  }
  std::printf("C++: %d passed, %d failed\n", passed, failed);
  return failed || moved < 10 * passed;
}
