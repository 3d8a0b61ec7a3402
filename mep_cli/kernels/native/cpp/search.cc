// The search of one vector path. The build compiles this file once for each, and once more for
// VNNI.
#include "screen.h"
#include "task.h"

namespace mep {
namespace {

constexpr bool kHasBytes = MEP_HAS_BYTES;

// Not inlined, so that no arithmetic can move out from under FlushSubnormals.
template <bool Bytes>
MEP_APART bool pack_as(const mep_screen& screen, int64_t first, int64_t last) {
  return pack_classes<Bytes>(screen, first, last);
}

template <bool Bytes, Extra kExtra>
MEP_APART bool search_as(const mep_screen& screen, const mep_search& search) {
  return Screen<Bytes, kExtra>(screen, search).run();
}

bool pack(const mep_screen& screen, int64_t first, int64_t last) {
  const FlushSubnormals flushing;
  return (screen.sharpness ? pack_as<false> : pack_as<kHasBytes>)(screen, first, last);
}

bool search(const mep_screen& screen, const mep_search& search) {
  const FlushSubnormals flushing;
  if (screen.sharpness) return search_as<false, Extra::kTail>(screen, search);
  if (search.lowest) return search_as<kHasBytes, Extra::kLowest>(screen, search);
  return search_as<kHasBytes, Extra::kNone>(screen, search);
}

}  // namespace

extern const Searcher MEP_SEARCHER = {pack, search};

}  // namespace mep
