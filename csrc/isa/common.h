// What every instruction set's file includes before it opens its target region. Headers must stay
// outside the region, or the linker could pick an AVX copy of a shared inline function.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "../backend.h"

#define GRAMLET_PRAGMA(text) _Pragma(#text)
#if defined(GRAMLET_EMULATED_INTRINSICS)
#define GRAMLET_TARGET_BEGIN(features)
#define GRAMLET_TARGET_END
#elif defined(__clang__)
#define GRAMLET_TARGET_BEGIN(features) \
  GRAMLET_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GRAMLET_TARGET_END GRAMLET_PRAGMA(clang attribute pop)
#else
#define GRAMLET_TARGET_BEGIN(features) GRAMLET_PRAGMA(GCC push_options) GRAMLET_PRAGMA(GCC target(features))
#define GRAMLET_TARGET_END GRAMLET_PRAGMA(GCC pop_options)
#endif

namespace gramlet {

// [bits per value][value], worked out at compile time from the bit at which a value's window starts.
template <int Values, class Rule>
constexpr auto per_window(Rule rule) {
  std::array<std::array<int16_t, Values>, 5> table{};
  for (int bits = 1; bits <= 4; ++bits)
    for (int value = 0; value < Values; ++value) table[bits][value] = int16_t(rule(bits * value));
  return table;
}

}  // namespace gramlet
