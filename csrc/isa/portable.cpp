// Plain C++ for any CPU. The compiler vectorises what it can.
#include "common.h"

namespace gramlet {
namespace {

using Lanes = int16_t __attribute__((vector_size(16)));
using Words = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));
using Wide = int32_t __attribute__((vector_size(32)));

template <class Vector>
inline Vector minimum(Vector a, Vector b) {
  return a < b ? a : b;
}
inline Lanes maximum(Lanes a, Lanes b) { return a < b ? b : a; }

// Clamping `a` first leaves exactly the room that `b` needs.
template <class Unsigned>
inline Unsigned add_saturated(Unsigned a, Unsigned b) {
  return minimum(a, ~b) + b;
}

inline Lanes subtract_saturated(Lanes a, Lanes b) {
  return maximum(minimum(a, INT16_MAX + minimum(b, Lanes{})), INT16_MIN + maximum(b, Lanes{})) - b;
}

inline Lanes multiply_high(Lanes a, Lanes b) {
  return __builtin_convertvector(__builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 16,
                                 Lanes);
}

inline Bytes pack(Lanes a, Lanes b) {
  a = minimum(a, Lanes{} + UINT8_MAX), b = minimum(b, Lanes{} + UINT8_MAX);
  Bytes both;
  for (int lane = 0; lane < 8; ++lane) both[lane] = a[lane], both[8 + lane] = b[lane];
  return both;
}

inline Bytes flag_equal(Bytes flags, int bit, Bytes a, Bytes b) {
  const uint8_t flag = 1 << bit;
  return flags | (Bytes(a == b) & flag);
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
template <class Number>
inline Sums widen(const Number* from) {
  return Sums{from[0], from[1], from[2], from[3]};
}
inline Words to_float16(Floats first, Floats second) {
  Words both;
  for (int lane = 0; lane < 4; ++lane)
    both[lane] = gramlet::to_float16(first[lane]), both[4 + lane] = gramlet::to_float16(second[lane]);
  return both;
}
inline Words upper_halves(Sums first, Sums second) {
  Words both;
  for (int lane = 0; lane < 4; ++lane) both[lane] = first[lane] >> 16, both[4 + lane] = second[lane] >> 16;
  return both;
}
inline void stream(void* to, Words value) { store(to, value); }

class Expander {
 public:
  static constexpr bool kPaints = false;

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
