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

class Expander {
 public:
  static constexpr bool kScalesAlphabet = false;

  explicit Expander(const Codec& codec) : codec_(codec) {}

  void points(const uint8_t* ring, int8_t* __restrict out) const {
    for (int t = 0; t < codec_.width; t += 8, ring += codec_.bits) {
      auto stream = load<uint64_t>(ring);
      for (int i = 0; i < 8; ++i, stream >>= codec_.bits)
        out[t + i] = codec_.alphabet[codec_.label(stream & codec_.window_mask())];
    }
  }

 private:
  const Codec& codec_;
};

#include "viterbi.inl"
#include "encode.inl"
#include "decode.inl"

}  // namespace

const Backend kPortable = {"portable", kLanes, [] { return true; }, encode_rows, decode_rows};

}  // namespace gramlet
