// Plain C++ for any CPU. The compiler vectorises what it can.
#include "common.h"

namespace gramlet {
namespace {

using Lanes = int16_t __attribute__((vector_size(16)));
using Wide = int32_t __attribute__((vector_size(32)));

inline Lanes minimum(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes maximum(Lanes a, Lanes b) { return a < b ? b : a; }

// Clamping `a` first leaves exactly the room that `b` needs.
inline Lanes add_saturated(Lanes a, Lanes b) {
  return maximum(minimum(a, INT16_MAX - maximum(b, Lanes{})), INT16_MIN - minimum(b, Lanes{})) + b;
}

inline Lanes subtract_saturated(Lanes a, Lanes b) {
  return maximum(minimum(a, INT16_MAX + minimum(b, Lanes{})), INT16_MIN + maximum(b, Lanes{})) - b;
}

inline Lanes multiply_high(Lanes a, Lanes b) {
  return __builtin_convertvector(__builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 16,
                                 Lanes);
}

using Sums = int32_t __attribute__((vector_size(16)));
using Floats = float __attribute__((vector_size(16)));
constexpr int kTile = 2;  // vectors of sums that each row keeps in registers

// To each sum, the product of its four entries with the four points.
inline Sums add_products(Sums sums, const uint8_t* entries, int32_t points) {
  for (int lane = 0; lane < 4; ++lane)
    for (int t = 0; t < 4; ++t) sums[lane] += entries[4 * lane + t] * int8_t(points >> 8 * t);
  return sums;
}
// To each sum, the products of two lanes.
inline Sums add_pairs(Sums sums, Lanes a, Lanes b) {
  for (int lane = 0; lane < 8; ++lane) sums[lane / 2] += a[lane] * b[lane];
  return sums;
}
inline float sum_lanes(Floats values) { return (values[0] + values[2]) + (values[1] + values[3]); }

class Expander {
 public:
  static constexpr bool kScalesAlphabet = false;

  explicit Expander(const Codec& codec) : codec_(codec) {}

  void points(const uint8_t* ring, int8_t* __restrict out) const {
    for (int t = 0; t < codec_.chunks() * kChunk; t += 8, ring += codec_.bits) {
      auto stream = load<uint64_t>(ring);
      for (int i = 0; i < 8; ++i, stream >>= codec_.bits)
        out[t + i] = codec_.alphabet[codec_.label(stream & codec_.window_mask())];
    }
  }

 private:
  const Codec& codec_;
};

#include "kernels.inl"

}  // namespace

const Backend kPortable = backend("portable", [] { return true; });

}  // namespace gramlet
