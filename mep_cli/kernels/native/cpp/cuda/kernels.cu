// The CUDA kernels. A team of threads takes each row, which is read once and written once.
#include "launch.h"
#include "loss.h"

namespace mep::gpu {
namespace {

template <class T, Norm kNorm>
__global__ void __launch_bounds__(kLargestTeam, 2)
    project(const Task task, int64_t rows, int team_bits) {
  using F = typename T::F;
  using Raw = typename T::Raw;
  constexpr F kInf = Limits<F>::kInf, kNan = Limits<F>::kNan;
  const Team team(team_bits);
  const bool is_real = team.row < rows;
  const int64_t row = is_real ? team.row : 0;
  Raw* targets = task.targets ? static_cast<Raw*>(task.targets) + row * task.classes : nullptr;
  const F margin = *row_of<F>(task.margin, row);

  const Share<T> share(task, rows, team);
  Summary<T> summary(share);
  const auto [lowest, highest, flags] = team.combine(summary.scan(targets));
  const bool is_skipped = !(flags & Extremes<F>::kHasPositive && flags & Extremes<F>::kHasNegative);
  const bool is_hopeless = flags & Extremes<F>::kHasNan || lowest == -kInf || highest == kInf;
  const bool is_unusable = share.has_bad_label || margin != margin || (is_hopeless && !is_skipped);
  const bool is_open = !is_skipped && !is_unusable && lowest < add_up(highest, margin);

  const Problem<T> problem{team, summary, lowest, highest, margin, is_open};
  const F level = level_of<kNorm>(problem);
  Loss<F> loss{};
  if (task.losses) loss = kNorm == Norm::kL1 ? loss_l1(problem, level) : loss_l2(problem, level);
  const F floor = flush(T::round_up(level));
  const F ceiling = flush(-T::round_up(add_up(-floor, margin)));
  const bool is_invalid = is_unusable || (is_open && (floor == kInf || ceiling == -kInf));
  const bool has_moved = is_open && !is_invalid;

  if (targets && has_moved) summary.clamp(targets, floor, ceiling);
  if (targets && is_invalid) summary.spoil(targets);
  if (!is_real || team.member != 0) return;
  task.status[row] = is_invalid ? kInvalid : is_skipped ? kSkipped : has_moved ? kMoved : kMeets;
  const auto if_moved = [&](F value, F otherwise) {
    return is_invalid ? kNan : has_moved ? value : otherwise;
  };
  if (task.levels) {
    F* levels = static_cast<F*>(task.levels) + kLevels * row;
    levels[kLevel] = is_unusable ? kNan : is_open ? level : -kInf;
    levels[kFloor] = if_moved(floor, -kInf);
    levels[kCeiling] = if_moved(ceiling, kInf);
    levels[kLowest] = is_unusable ? kNan : is_skipped ? kInf : lowest;
    levels[kHighest] = is_unusable ? kNan : is_skipped ? -kInf : highest;
  }
  if (task.losses) {
    F* losses = static_cast<F*>(task.losses) + kLosses * row;
    losses[kLoss] = if_moved(loss.value, 0);
    losses[kDetail] = if_moved(loss.detail, 0);
  }
}

template <class T, Norm kNorm>
__global__ void __launch_bounds__(kLargestTeam)
    differentiate(const Task task, int64_t rows, int team_bits) {
  using F = typename T::F;
  using Bits = std::make_unsigned_t<Int<F>>;
  const Team team(team_bits);
  if (team.row >= rows) return;
  const F* levels = static_cast<const F*>(task.levels) + kLevels * team.row;
  const F detail = static_cast<const F*>(task.losses)[kLosses * team.row + kDetail];
  const F floor = levels[kFloor], weight = *row_of<F>(task.weights, team.row);
  const Slope<F, kNorm> slope(levels[kLevel], levels[kLowest], detail,
                              *row_of<F>(task.margin, team.row));
  const bool is_invalid = floor != floor, has_moved = floor > -Limits<F>::kInf;

  const Share<T> share(task, rows, team);
  Bits* gradients = static_cast<Bits*>(task.gradients) + team.row * task.classes;
  for (int index = 0; index < share.quads; ++index) {
    const Quad<T> quad = share.read(index);
    Four<Bits> found{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const F x = flush(T::widen(quad.raw[i]));
      const F value = is_invalid ? floor : has_moved ? weight * slope(x, quad.marked[i]) : 0;
      if (quad.live[i]) found.set(i, bit_cast<Bits>(value));
    }
    share.write(gradients, quad.column, found);
  }
}

using Kernel = void (*)(Task, int64_t, int);

template <class T>
Kernel kernel_of(const Task& task) {
  const bool is_l1 = task.norm == Norm::kL1;
  if (task.gradients) return is_l1 ? differentiate<T, Norm::kL1> : differentiate<T, Norm::kL2>;
  return is_l1 ? project<T, Norm::kL1> : project<T, Norm::kL2>;
}

Kernel kernel_for(const Task& task) {
  switch (task.dtype) {
    case Dtype::kFloat16:
      return kernel_of<Float16>(task);
    case Dtype::kBfloat16:
      return kernel_of<Bfloat16>(task);
    case Dtype::kFloat32:
      return kernel_of<Float32>(task);
    default:
      return kernel_of<Float64>(task);
  }
}

// Longer shares need fewer exchanges between threads, but their segments are more often crowded.
int team_bits_for(int64_t classes) {
  const int share = classes > 1024 ? 128 : 64;
  int bits = 0;
  while (1 << bits < kLargestTeam && share << bits < classes) ++bits;
  return bits;
}

const char* words_for(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

const char* why_not_runnable() {
  cudaFuncAttributes attributes;
  return words_for(cudaFuncGetAttributes(&attributes, kernel_for(Task{})));
}

const char* use_device(int device) { return words_for(cudaSetDevice(device)); }

const char* launch(const Task& task, int64_t rows, void* stream) {
  constexpr int kSharedBlock = 128;  // Teams of up to a warp share a block.
  Task copy = task;
  int team_bits = team_bits_for(task.classes);
  const int block = 1 << team_bits > kWarp ? 1 << team_bits : kSharedBlock;
  const int64_t blocks = ((rows << team_bits) + block - 1) / block;
  if (blocks > INT32_MAX) return "too many rows for one call";
  void* arguments[] = {&copy, &rows, &team_bits};
  return words_for(cudaLaunchKernel(kernel_for(task), dim3(blocks), dim3(block), arguments, 0,
                                    static_cast<cudaStream_t>(stream)));
}

}  // namespace mep::gpu
