// AVX2. Its only table lookup has 16 bytes, so the decoder looks up half the alphabet and mirrors it.
#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

namespace gramlet {
namespace {

// Byte shuffles and a shift for 16 windows. A shuffle index of 0x80 gives zero.
constexpr auto kFirstByte = per_window<16>([](int bit) { return bit / 8 << 8 | 0x80; });
constexpr auto kNextBytes = per_window<16>([](int bit) { return (bit / 8 + 2) << 8 | (bit / 8 + 1); });
constexpr auto kAlign = per_window<16>([](int bit) { return 256 >> bit % 8; });

GRAMLET_TARGET_BEGIN("avx2,bmi2")

using Lanes = int16_t __attribute__((vector_size(32)));

inline Lanes minimum(Lanes a, Lanes b) { return Lanes(_mm256_min_epi16(__m256i(a), __m256i(b))); }
inline Lanes add_saturated(Lanes a, Lanes b) { return Lanes(_mm256_adds_epi16(__m256i(a), __m256i(b))); }
inline Lanes subtract_saturated(Lanes a, Lanes b) { return Lanes(_mm256_subs_epi16(__m256i(a), __m256i(b))); }
inline Lanes multiply_high(Lanes a, Lanes b) { return Lanes(_mm256_mulhi_epi16(__m256i(a), __m256i(b))); }

inline __m256i load256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
template <bool Stream = false>
inline void store256(void* to, __m256i value) {
  if constexpr (Stream) _mm256_stream_si256(static_cast<__m256i*>(to), value);
  else _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}
inline __m256i load_twice(const void* from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

// 32 bytes. An index of 16 or more reads both halves, and the second cancels the first.
struct ByteTable {
  __m256i low, difference;

  ByteTable(__m256i first16, __m256i last16) : low(first16), difference(_mm256_xor_si256(first16, last16)) {}

  __m256i operator[](__m256i index) const {
    const __m256i upper = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    return _mm256_xor_si256(_mm256_shuffle_epi8(low, index), _mm256_shuffle_epi8(difference, upper));
  }
};

using Sums = int32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));
constexpr int kTile = 2;  // vectors of sums that each row keeps in registers

// To each sum, the product of its four entries with the four points.
inline Sums add_products(Sums sums, const uint8_t* entries, int32_t points) {
  const __m256i pairs = _mm256_maddubs_epi16(load256(entries), _mm256_set1_epi32(points));
  return sums + Sums(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
// To each sum, the products of two lanes.
inline Sums add_pairs(Sums sums, Lanes a, Lanes b) {
  return sums + Sums(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
inline float sum_lanes(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

class Expander {
 public:
  static constexpr bool kScalesAlphabet = true;

  explicit Expander(const Codec& codec)
      : chunks_(codec.chunks()), half_chunk_bytes_(codec.bits * kChunk / 16),
        first_byte_(load256(&kFirstByte[codec.bits])), next_bytes_(load256(&kNextBytes[codec.bits])),
        align_(load256(&kAlign[codec.bits])), mask_(_mm256_set1_epi16(codec.window_mask())),
        multiplier_(_mm256_set1_epi16(codec.multiplier)), increment_(_mm256_set1_epi16(codec.increment)),
        alphabet_(load_twice(&codec.alphabet[0]), load_twice(&codec.alphabet[16])) {
    for (int i = 0; i < 4; ++i) {  // in the order that the packs in bfloat16() undo
      const __m128i eight = _mm_setr_epi32(load<int32_t>(&codec.alphabet[4 * i]),
                                           load<int32_t>(&codec.alphabet[16 + 4 * i]), 0, 0);
      alphabet_floats_[i] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(eight));
    }
  }

  void points(const uint8_t* ring, int8_t* out) const {
    for (int chunk = 0; chunk < chunks_; ++chunk, ring += 2 * half_chunk_bytes_, out += kChunk) {
      const auto [index, mirrored] = labels(ring);
      const __m256i points = _mm256_sub_epi8(_mm256_xor_si256(alphabet_[index], mirrored), mirrored);
      store256(out, _mm256_permute4x64_epi64(points, 0b11'01'10'00));
    }
  }

  // Scales and rounds 32 alphabet entries instead of every value, then looks up their two bytes.
  template <bool Stream>
  void bfloat16(const uint8_t* ring, float gain, uint16_t* out) const {
    const __m256i first = _mm256_packus_epi32(scaled(0, gain), scaled(1, gain));
    const __m256i second = _mm256_packus_epi32(scaled(2, gain), scaled(3, gain));
    const __m256i byte = _mm256_set1_epi16(0xff);
    const ByteTable low =
        spread(_mm256_packus_epi16(_mm256_and_si256(first, byte), _mm256_and_si256(second, byte)));
    const ByteTable high =
        spread(_mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8)));
    for (int chunk = 0; chunk < chunks_; ++chunk, ring += 2 * half_chunk_bytes_, out += kChunk) {
      const auto [index, mirrored] = labels(ring);
      const __m256i lows = low[index];
      const __m256i highs = _mm256_xor_si256(high[index], _mm256_and_si256(mirrored, _mm256_set1_epi8(-128)));
      store256<Stream>(out, _mm256_unpacklo_epi8(lows, highs));
      store256<Stream>(out + 16, _mm256_unpackhi_epi8(lows, highs));
    }
  }

 private:
  struct Labels {
    __m256i index, mirrored;  // into the first half; all ones for a label of the second
  };

  // One byte for each of values 0-7, 16-23, 8-15, 24-31.
  Labels labels(const uint8_t* ring) const {
    const __m256i labels = _mm256_packs_epi16(signed_labels(ring), signed_labels(ring + half_chunk_bytes_));
    const __m256i mirrored = _mm256_cmpgt_epi8(_mm256_setzero_si256(), labels);
    return {_mm256_xor_si256(labels, mirrored), mirrored};
  }

  // AVX2 has no 16-bit shift by lane, so two multiplies align the bytes of each window.
  __m256i signed_labels(const uint8_t* ring) const {
    const __m256i bytes = load_twice(ring);
    const __m256i head = _mm256_mulhi_epu16(_mm256_shuffle_epi8(bytes, first_byte_), align_);
    const __m256i tail = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, next_bytes_), align_);
    const __m256i windows = _mm256_and_si256(_mm256_or_si256(head, tail), mask_);
    return _mm256_srai_epi16(_mm256_add_epi16(_mm256_mullo_epi16(windows, multiplier_), increment_),
                             16 - kLabelBits);
  }

  __m256i scaled(int quarter, float gain) const {
    const __m256i bits = _mm256_castps_si256(_mm256_mul_ps(alphabet_floats_[quarter], _mm256_set1_ps(gain)));
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd), 16);
  }

  static ByteTable spread(__m256i bytes) {
    return {_mm256_permute2x128_si256(bytes, bytes, 0x00), _mm256_permute2x128_si256(bytes, bytes, 0x11)};
  }

  const int chunks_, half_chunk_bytes_;
  const __m256i first_byte_, next_bytes_, align_, mask_, multiplier_, increment_;
  const ByteTable alphabet_;
  __m256 alphabet_floats_[4];
};

#include "kernels.inl"

GRAMLET_TARGET_END

bool supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }

}  // namespace

const Backend kAvx2 = backend("avx2", supported);

}  // namespace gramlet
#endif
