// Runs every vector path under the sanitizers, on odd widths and on unaligned buffers that end
// where their data does. All paths must give the same bytes, and so must any number of threads.
// `.ci/run` builds and runs it.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "mep.h"
#include "task.h"

namespace mep {
extern const VectorPath path_emulated64;
extern const Searcher search_emulated64, search_avx512;
}  // namespace mep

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
    mep_ascent state{given.data(),
                     centre.data(),
                     scale.data(),
                     weights.data(),
                     biases.data(),
                     rows.data(),
                     ones.data(),
                     ones.data(),
                     positives.data(),
                     starts.data(),
                     ids.data(),
                     duals.data(),
                     width,
                     stride,
                     classes,
                     1,
                     1};
    std::vector<int32_t> new_ids(2 * ids.size() + kRoom * kRows);
    std::vector<float> new_duals(new_ids.size());
    mep_review review{rows.data(), products.data(), biases.data(),  nullptr,
                      nullptr,     nullptr,         leads.data(),   losses.data(),
                      rest.data(), sizes.data(),    new_ids.data(), new_duals.data(),
                      kRows,       classes,         kRoom,          0.3f};
    // Every other round gets only each row's list, and the highest few outside it.
    constexpr int64_t kLength = 3;
    std::vector<float> own, highest, bars;
    std::vector<int32_t> others;
    for (int64_t r = 0; round % 2 && r < kRows; ++r) {
      std::vector<std::pair<float, int32_t>> all(classes + kLength, {-INFINITY, int32_t(classes)});
      for (int32_t c = 0; c < classes; ++c) all[c] = {products[r * classes + c] + biases[c], c};
      for (int64_t i = starts[r]; i < starts[r + 1]; ++i) {
        own.push_back(std::exchange(all[ids[i]], all.back()).first);
      }
      std::sort(all.rbegin(), all.rend());
      for (int k = 0; k < kLength; ++k)
        highest.push_back(all[k].first), others.push_back(all[k].second);
      bars.push_back(all[kLength].first);
    }
    if (round % 2) {
      review.scores = highest.data(), review.others = others.data(), review.length = kLength;
      review.own = own.data(), review.bars = bars.data(), review.biases = nullptr;
    }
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

// Vectors that are made to break the search's bound.
enum Trap {
  kPlain,
  kNearTies,
  kAllEqual,
  kHugeVector,
  kHugeDimension,
  kFarFromZero,
  kUnlikeLengths,
  kSubnormals,
  kLargestSums,
  kOneWay,
  kRuledOut,
  kNotFinite,
  kTraps
};

struct Contestants {
  std::vector<float> rows, classes, bias, row_centre, class_centre, balance;
};

// The transform of packing.h, which is its own inverse.
void mix(float* x, int64_t width) {
  for (int64_t size = 128; width; x += size, width -= size) {
    while (size > width) size /= 2;
    for (int64_t half = 1; half < size; half *= 2) {
      for (int64_t i = 0; i < size; ++i) {
        if (i & half) continue;
        const double a = x[i], b = x[i + half];
        x[i] = float((a + b) * M_SQRT1_2), x[i + half] = float((a - b) * M_SQRT1_2);
      }
    }
  }
}

Contestants contestants(Trap trap, int64_t rows, int64_t classes, int64_t width) {
  std::normal_distribution<float> normal;
  std::uniform_real_distribution<float> uniform;
  const auto vectors = [&](int64_t count) {
    std::vector<float> all(count * width);
    for (int64_t i = 0; i < count; ++i) {
      float *x = &all[i * width], size = uniform(random_bits);
      for (int64_t j = 0; j < width; ++j) {
        x[j] = normal(random_bits);
        if (trap == kNearTies && i) x[j] = all[j] * (1 + 1e-6f * x[j]);
        if (trap == kAllEqual) x[j] = all[j];
        if (trap == kHugeVector && i == count / 2) x[j] *= 1e7f;
        if (trap == kHugeDimension && j == width / 2) x[j] *= 1e5f;
        if (trap == kFarFromZero) x[j] += 1000;
        if (trap == kUnlikeLengths) x[j] *= std::pow(1000.f, size);
        if (trap == kSubnormals) x[j] *= std::pow(1e-44f, size);
        if (trap == kLargestSums) x[j] = i % 2 ? size : -size;
        // The first sets the step, and all the others are then rounded the same way.
        if (trap == kOneWay) x[j] = (i % 2 ? 1 : -1) * (j ? 1 : 1.7f + size / 5);
        if (trap == kNotFinite && i % 4 == 1 && count == rows && j == 0)
          x[j] = i % 8 == 1 ? NAN : 3e38f;
      }
      if (trap == kLargestSums || trap == kOneWay) mix(x, width);
    }
    return all;
  };
  const std::vector<float> zeros(width), far(width, trap == kFarFromZero ? 1000 : 0);
  Contestants made{vectors(rows), vectors(classes), std::vector<float>(classes), far, far, zeros};
  for (float& factor : made.balance)
    factor = trap == kPlain ? std::exp(normal(random_bits) / 4) : 1;
  for (float& bias : made.bias) {
    if (trap == kRuledOut)
      bias = random_bits() % 3 ? -INFINITY : random_bits() % 2 ? -3.4e38f : 1e6f;
  }
  return made;
}

// In the order that packing.h promises, with subnormals taken for zero.
float fixed_score(const float* a, const float* b, int64_t width, float bias) {
  const auto flushed = [](float x) { return std::isnormal(x) || !std::isfinite(x) ? x : 0; };
  float sums[32] = {};
  for (int64_t j = 0; j < width; ++j) {
    sums[j % 32] = flushed(sums[j % 32] + flushed(flushed(a[j]) * flushed(b[j])));
  }
  for (int half = 16; half; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] = flushed(sums[i] + sums[i + half]);
  }
  return sums[0] + bias;
}

// In two calls, of which the second goes on with the other classes. `mode` 1 asks for the lowest
// score, and 2 for the tail. With all the credit it needs, it may give up no finite row.
bool search_is_exact(const mep::Searcher& searcher, Trap trap, int64_t width, int mode) {
  const int64_t rows = 1 + random_bits() % 19, classes = 20 + random_bits() % 250;
  const int64_t length = 1 + random_bits() % 9, split = 1 + random_bits() % (classes - 1);
  const Contestants given = contestants(trap, rows, classes, width);
  std::vector<int64_t> starts{0}, credits(rows, int64_t{1} << 40);
  std::vector<int32_t> named, ids(rows * length), sizes(rows);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; r % 2 && mode != 2 && c < classes; ++c) {
      if (random_bits() % 8 == 0) named.push_back(int32_t(c));
    }
    starts.push_back(named.size());
  }
  std::vector<float> own(named.size()), scores(ids.size()), bars(rows, -INFINITY), errors(rows),
      lowest(rows, INFINITY);
  std::vector<double> tails(rows);
  const float sharpness = mode == 2 ? 0.5f : 0;
  for (const auto& [first, count] : {std::pair{int64_t{0}, split}, {split, classes - split}}) {
    const size_t size = (count + MEP_PANEL - 1) / MEP_PANEL * MEP_PANEL * (2 * width + 24);
    void* packed = nullptr;
    if (posix_memalign(&packed, 64, size)) return false;
    const auto from = given.classes.begin() + first * width;
    const std::vector<float> part(from, from + count * width);
    const mep_screen screen{part.data(),
                            &given.bias[first],
                            given.row_centre.data(),
                            given.class_centre.data(),
                            given.balance.data(),
                            packed,
                            width,
                            count,
                            first,
                            sharpness};
    const mep_search search{given.rows.data(),
                            starts.data(),
                            named.data(),
                            own.data(),
                            ids.data(),
                            scores.data(),
                            sizes.data(),
                            bars.data(),
                            credits.data(),
                            errors.data(),
                            tails.data(),
                            mode == 1 ? lowest.data() : nullptr,
                            rows,
                            length};
    const bool ran = searcher.pack(screen, 0, count) && searcher.search(screen, search);
    std::free(packed);
    if (!ran) return false;
  }
  for (int64_t r = 0; r < rows; ++r) {
    if ((bars[r] == INFINITY) != (trap == kNotFinite && r % 4 == 1)) return false;
    if (bars[r] == INFINITY) continue;
    std::vector<std::pair<float, int32_t>> all, found;  // The highest sort first.
    for (int32_t c = 0; c < classes; ++c) {
      all.push_back(
          {-fixed_score(&given.rows[r * width], &given.classes[c * width], width, given.bias[c]),
           c});
      if (mode == 1 && -all[c].first < lowest[r]) return false;
    }
    for (int64_t i = starts[r]; i < starts[r + 1]; ++i) {
      if (-std::exchange(all[named[i]].first, INFINITY) != own[i]) return false;
    }
    std::sort(all.begin(), all.end());
    while (!all.empty() && all.back().first == INFINITY) all.pop_back();
    for (int64_t i = 0; i < sizes[r]; ++i)
      found.push_back({-scores[r * length + i], ids[r * length + i]});
    std::sort(found.begin(), found.end());
    if (sizes[r] != std::min<int64_t>(length, all.size())) return false;
    if (!std::equal(found.begin(), found.end(), all.begin())) return false;
    double tail = 0;
    for (size_t i = sizes[r]; i < all.size(); ++i) {
      if (-all[i].first > bars[r]) return false;
      tail += std::exp2((-double(all[i].first) - bars[r]) * sharpness);
    }
    const bool is_tame = trap == kPlain || trap == kAllEqual || trap == kOneWay;
    const double doubt = std::exp2(errors[r] * sharpness) - 1 + 1e-4;
    if (mode == 2 && is_tame && !(std::abs(tails[r] - tail) <= doubt * tail + 1e-20)) return false;
  }
  return true;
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
  std::vector<const mep::Searcher*> searchers = {&mep::search_emulated64};
  for (auto* path = mep::vector_paths(); path->searcher; ++path)
    searchers.push_back(path->searcher);
#if defined(__x86_64__)
  if (mep::find_vector_path("avx512").name) searchers.push_back(&mep::search_avx512);  // No VNNI.
#endif
  for (size_t s = 0; s < searchers.size(); ++s) {
    for (const int64_t width : {1, 2, 3, 7, 16, 33, 128, 131, 200, 1027}) {
      for (int turn = 0; turn < 3 * kTraps; ++turn) {
        const bool ok = search_is_exact(*searchers[s], Trap(turn / 3), width, turn % 3);
        if (!ok)
          std::printf("search %d: width %d, trap %d, mode %d\n", int(s), int(width), turn / 3,
                      turn % 3);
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
  return failed || moved < 5 * passed;
}
