// NEON on 64-bit Arm, where one table instruction looks up all 64 points.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "common.h"

namespace gramlet {
namespace {

// Byte shuffles and shifts for 8 windows. A shuffle index of 0x80 gives zero, and a negative shift goes
// right.
constexpr auto kFirstByte = per_window<8>([](int bit) { return 0x8000 | bit / 8; });
constexpr auto kNextBytes = per_window<8>([](int bit) { return (bit / 8 + 2) << 8 | (bit / 8 + 1); });
constexpr auto kDown = per_window<8>([](int bit) { return -(bit % 8); });

using Lanes = int16x8_t;

inline Lanes minimum(Lanes a, Lanes b) { return vminq_s16(a, b); }
inline Lanes add_saturated(Lanes a, Lanes b) { return vqaddq_s16(a, b); }
inline Lanes subtract_saturated(Lanes a, Lanes b) { return vqsubq_s16(a, b); }
inline Lanes multiply_high(Lanes a, Lanes b) {
  const int32x4_t low = vmull_s16(vget_low_s16(a), vget_low_s16(b)), high = vmull_high_s16(a, b);
  return vuzp2q_s16(vreinterpretq_s16_s32(low), vreinterpretq_s16_s32(high));
}

using Sums = int32x4_t;
using Floats = float32x4_t;
constexpr int kTile = 4;  // vectors of sums that each row keeps in registers

// To each sum, the product of its four entries with the four points.
inline Sums add_products(Sums sums, const uint8_t* entries, int32_t points) {
  const int8x16_t left = vreinterpretq_s8_u8(vld1q_u8(entries)),
                  right = vreinterpretq_s8_s32(vdupq_n_s32(points));
  const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(left, right)));
}
// To each sum, the products of two lanes.
inline Sums add_pairs(Sums sums, Lanes a, Lanes b) {
  return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(a), vget_low_s16(b)), a, b);
}
inline float sum_lanes(Floats values) { return vaddvq_f32(values); }

class Expander {
 public:
  static constexpr bool kScalesAlphabet = true;

  explicit Expander(const Codec& codec)
      : width_(codec.width), bits_(codec.bits), first_byte_(load<uint8x16_t>(&kFirstByte[bits_])),
        next_bytes_(load<uint8x16_t>(&kNextBytes[bits_])), down_(load<int16x8_t>(&kDown[bits_])),
        up_(vaddq_s16(down_, vdupq_n_s16(8))), mask_(vdupq_n_u16(codec.window_mask())),
        multiplier_(vdupq_n_u16(codec.multiplier)), increment_(vdupq_n_u16(codec.increment)),
        alphabet_(vld1q_s8_x4(codec.alphabet.data())) {
    for (int label = 0; label < kLabels; ++label) alphabet_floats_[label] = codec.alphabet[label];
  }

  void points(const uint8_t* ring, int8_t* out) const {
    for (int t = 0; t < (width_ + kChunk - 1) / kChunk * kChunk; t += 16, ring += 2 * bits_)
      vst1q_s8(out + t, vqtbl4q_s8(alphabet_, labels(ring)));
  }

  // Scales and rounds the alphabet instead of every value, then looks up the two bytes of each.
  template <bool Stream>
  void bfloat16(const uint8_t* ring, float gain, uint16_t* out) const {
    uint16_t scaled[kLabels];
    for (int label = 0; label < kLabels; ++label) scaled[label] = to_bfloat16(gain * alphabet_floats_[label]);
    uint8x16x4_t low, high;
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint8x16x2_t bytes = vld2q_u8(reinterpret_cast<const uint8_t*>(scaled + 16 * quarter));
      low.val[quarter] = bytes.val[0], high.val[quarter] = bytes.val[1];
    }
    for (int t = 0; t < width_; t += 16, ring += 2 * bits_) {
      const uint8x16_t index = labels(ring);
      const uint8x16x2_t bytes = {{vqtbl4q_u8(low, index), vqtbl4q_u8(high, index)}};
      vst2q_u8(reinterpret_cast<uint8_t*>(out + t), bytes);
    }
  }

 private:
  uint8x16_t labels(const uint8_t* ring) const {
    return vshrq_n_u8(vuzp2q_u8(hashes(ring), hashes(ring + bits_)), 8 - kLabelBits);
  }

  uint8x16_t hashes(const uint8_t* ring) const {
    const uint8x16_t bytes = vld1q_u8(ring);
    const uint16x8_t head = vshlq_u16(vreinterpretq_u16_u8(vqtbl1q_u8(bytes, first_byte_)), down_);
    const uint16x8_t tail = vshlq_u16(vreinterpretq_u16_u8(vqtbl1q_u8(bytes, next_bytes_)), up_);
    return vreinterpretq_u8_u16(vmlaq_u16(increment_, vandq_u16(vorrq_u16(head, tail), mask_), multiplier_));
  }

  const int width_, bits_;
  const uint8x16_t first_byte_, next_bytes_;
  const int16x8_t down_, up_;
  const uint16x8_t mask_, multiplier_, increment_;
  const int8x16x4_t alphabet_;
  float alphabet_floats_[kLabels];
};

#include "kernels.inl"

}  // namespace

const Backend kNeon = backend("neon", [] { return true; });

}  // namespace gramlet
#endif
