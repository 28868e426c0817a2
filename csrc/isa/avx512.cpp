// AVX-512 F and BW. Word permutes fetch the windows and look up the whole alphabet in two registers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

namespace gramlet {
namespace {

constexpr auto kFirstWord = per_window<kChunk>([](int bit) { return bit / 16; });
constexpr auto kShift = per_window<kChunk>([](int bit) { return bit % 16; });
constexpr auto kOddWords = per_window<kChunk>([](int bit) { return 2 * bit + 1; })[1];
constexpr auto kReverse = per_window<kChunk>([](int bit) { return 31 - bit; })[1];

GRAMLET_TARGET_BEGIN("avx512f,avx512bw,bmi2")

using Lanes = int16_t __attribute__((vector_size(64)));
using Words = uint16_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));

inline Words minimum(Words a, Words b) { return Words(_mm512_min_epu16(__m512i(a), __m512i(b))); }
inline Bytes minimum(Bytes a, Bytes b) { return Bytes(_mm512_min_epu8(__m512i(a), __m512i(b))); }
inline Words add_saturated(Words a, Words b) { return Words(_mm512_adds_epu16(__m512i(a), __m512i(b))); }
inline Bytes add_saturated(Bytes a, Bytes b) { return Bytes(_mm512_adds_epu8(__m512i(a), __m512i(b))); }
inline Lanes subtract_saturated(Lanes a, Lanes b) { return Lanes(_mm512_subs_epi16(__m512i(a), __m512i(b))); }
inline Lanes multiply_high(Lanes a, Lanes b) { return Lanes(_mm512_mulhi_epi16(__m512i(a), __m512i(b))); }
inline Bytes pack(Lanes a, Lanes b) { return Bytes(_mm512_packus_epi16(__m512i(a), __m512i(b))); }
inline Bytes flag_equal(Bytes flags, int bit, Bytes a, Bytes b) {
  const auto equal = _mm512_cmpeq_epi8_mask(__m512i(a), __m512i(b));
  return Bytes(_mm512_mask_add_epi8(__m512i(flags), equal, __m512i(flags), _mm512_set1_epi8(1 << bit)));
}

inline __m256i load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
inline void stream(void* to, Words value) { _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(value)); }

using Sums = int32_t __attribute__((vector_size(64)));
using Floats = float __attribute__((vector_size(64)));
constexpr int kTile = 4;  // vectors of sums that each row keeps in registers

// To each sum, the product of its four entries with the four points.
inline Sums add_products(Sums sums, const uint8_t* entries, int32_t points) {
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_loadu_si512(entries), _mm512_set1_epi32(points));
  return sums + Sums(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}
// To each sum, the products of two lanes.
inline Sums add_pairs(Sums sums, Lanes a, Lanes b) {
  return sums + Sums(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
inline float sum_lanes(Floats values) {
  float __attribute__((vector_size(16))) quarters[4];  // GCC has no __builtin_shufflevector before 12
  std::memcpy(quarters, &values, sizeof values);
  const auto four = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
inline Sums widen(const int8_t* from) {
  return Sums(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
inline Sums widen(const int16_t* from) { return Sums(_mm512_cvtepi16_epi32(load256(from))); }
inline Words to_float16(Floats first, Floats second) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(__m512(first), _MM_FROUND_TO_NEAREST_INT));
  return Words(_mm512_inserti64x4(low, _mm512_cvtps_ph(__m512(second), _MM_FROUND_TO_NEAREST_INT), 1));
}
inline Words upper_halves(Sums first, Sums second) {
  return Words(_mm512_permutex2var_epi16(__m512i(first), _mm512_loadu_si512(&kOddWords), __m512i(second)));
}

class Expander {
 public:
  static constexpr bool kPaints = true;

  explicit Expander(const Codec& codec)
      : chunks_(codec.chunks()), chunk_bytes_(codec.bits * kChunk / 8),
        first_word_(_mm512_loadu_si512(&kFirstWord[codec.bits])),
        next_word_(_mm512_add_epi16(first_word_, _mm512_set1_epi16(1))),
        down_(_mm512_loadu_si512(&kShift[codec.bits])), up_(_mm512_sub_epi16(_mm512_set1_epi16(16), down_)),
        mask_(_mm512_set1_epi16(codec.window_mask())), multiplier_(_mm512_set1_epi16(codec.multiplier)),
        increment_(_mm512_set1_epi16(codec.increment)),
        first_half_(_mm512_cvtepi8_epi16(load256(&codec.alphabet[0]))),
        second_half_(_mm512_cvtepi8_epi16(load256(&codec.alphabet[32]))) {}

  void points(const uint8_t* ring, int8_t* out) const {
    for (int chunk = 0; chunk < chunks_; ++chunk, ring += chunk_bytes_, out += kChunk) {
      const __m512i points = _mm512_permutex2var_epi16(first_half_, labels(ring), second_half_);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm512_cvtepi16_epi8(points));
    }
  }

  void words(const uint8_t* ring, int16_t* out) const {
    for (int chunk = 0; chunk < chunks_; ++chunk, ring += chunk_bytes_, out += kChunk)
      _mm512_storeu_si512(out, _mm512_permutex2var_epi16(first_half_, labels(ring), second_half_));
  }

  // Calls put() with each vector of values. palette: the 16-bit floats that stand for the first 32 labels.
  template <class Put>
  void paint(const uint8_t* ring, const Words* palette, Put put) const {
    const __m512i first = __m512i(*palette);
    const __m512i second =
        _mm512_permutexvar_epi16(_mm512_loadu_si512(&kReverse), __m512i(*palette ^ 0x8000));
    for (int chunk = 0; chunk < chunks_; ++chunk, ring += chunk_bytes_)
      put(Words(_mm512_permutex2var_epi16(first, labels(ring), second)));
  }

 private:
  __m512i labels(const uint8_t* ring) const {
    const __m512i words = _mm512_castsi256_si512(load256(ring));
    const __m512i head = _mm512_srlv_epi16(_mm512_permutexvar_epi16(first_word_, words), down_);
    const __m512i tail = _mm512_sllv_epi16(_mm512_permutexvar_epi16(next_word_, words), up_);
    const __m512i windows = _mm512_and_si512(_mm512_or_si512(head, tail), mask_);
    return _mm512_srli_epi16(_mm512_add_epi16(_mm512_mullo_epi16(windows, multiplier_), increment_),
                             16 - kLabelBits);
  }

  const int chunks_, chunk_bytes_;
  const __m512i first_word_, next_word_, down_, up_, mask_, multiplier_, increment_;
  const __m512i first_half_, second_half_;  // of the alphabet, as words
};

#include "kernels.inl"

GRAMLET_TARGET_END

bool supported() { return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }

}  // namespace

const Backend kAvx512 = backend("avx512", supported);

}  // namespace gramlet
#endif
