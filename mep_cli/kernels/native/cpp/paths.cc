// Finds out which builds of rows.cc this processor can run.
#include <array>

#include "task.h"

namespace mep {

extern const VectorPath path_baseline, path_avx2, path_avx512;
extern const Searcher search_baseline, search_avx2, search_avx512, search_vnni;

const VectorPath* vector_paths() {
  static const auto paths = [] {
    std::array<VectorPath, 4> found{};
    int count = 0;
#if defined(__x86_64__)
    const auto add = [&](const VectorPath& path, const Searcher& searcher) {
      found[count] = path;
      found[count++].searcher = &searcher;
    };
    // Every processor with these three also has F16C, which Clang cannot be asked about.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                      __builtin_cpu_supports("bmi2");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      add(path_avx512, __builtin_cpu_supports("avx512vnni") ? search_vnni : search_avx512);
    }
    if (avx2) add(path_avx2, search_avx2);
    add(path_baseline, search_baseline);
#else
    found[count] = path_baseline;
    found[count].name = "neon";
#endif
    return found;
  }();
  return paths.data();
}

const VectorPath& find_vector_path(std::string_view name) {
  const VectorPath* path = vector_paths();
  while (path->name && name != path->name) ++path;
  return *path;
}

}  // namespace mep
