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
using Words = uint16x8_t;
using Bytes = uint8x16_t;

inline Words minimum(Words a, Words b) { return vminq_u16(a, b); }
inline Bytes minimum(Bytes a, Bytes b) { return vminq_u8(a, b); }
inline Words add_saturated(Words a, Words b) { return vqaddq_u16(a, b); }
inline Bytes add_saturated(Bytes a, Bytes b) { return vqaddq_u8(a, b); }
inline Bytes pack(Lanes a, Lanes b) { return vqmovun_high_s16(vqmovun_s16(a), b); }
// All eight flags are set in turn, so an average can shift each in from the top.
inline Bytes flag_equal(Bytes flags, int, Bytes a, Bytes b) { return vrhaddq_u8(flags, vceqq_u8(a, b)); }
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
inline Sums widen(const int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from))))));
}
inline Sums widen(const int16_t* from) { return vmovl_s16(vld1_s16(from)); }
inline Words to_float16(Floats first, Floats second) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(first), second));
}
inline Words upper_halves(Sums first, Sums second) {
  return vuzp2q_u16(vreinterpretq_u16_s32(first), vreinterpretq_u16_s32(second));
}
inline void stream(void* to, Words value) { vst1q_u16(static_cast<uint16_t*>(to), value); }

class Expander {
 public:
  static constexpr bool kPaints = true;

  explicit Expander(const Codec& codec)
      : width_(codec.width), bits_(codec.bits), first_byte_(load<uint8x16_t>(&kFirstByte[bits_])),
        next_bytes_(load<uint8x16_t>(&kNextBytes[bits_])), down_(load<int16x8_t>(&kDown[bits_])),
        up_(vaddq_s16(down_, vdupq_n_s16(8))), mask_(vdupq_n_u16(codec.window_mask())),
        multiplier_(vdupq_n_u16(codec.multiplier)), increment_(vdupq_n_u16(codec.increment)),
        alphabet_(vld1q_s8_x4(codec.alphabet.data())) {}

  void points(const uint8_t* ring, int8_t* out) const {
    for (int t = 0; t < (width_ + kChunk - 1) / kChunk * kChunk; t += 16, ring += 2 * bits_)
      vst1q_s8(out + t, vqtbl4q_s8(alphabet_, labels(ring)));
  }

  // Calls put() with each vector of values. palette: the 16-bit floats that stand for the first 32 labels.
  template <class Put>
  void paint(const uint8_t* ring, const Words* palette, Put put) const {
    const auto reversed = [](Bytes bytes) { return vrev64q_u8(vextq_u8(bytes, bytes, 8)); };
    uint8x16x4_t low, high;
    for (int quarter = 0; quarter < 2; ++quarter) {
      const Bytes first = Bytes(palette[2 * quarter]), second = Bytes(palette[2 * quarter + 1]);
      low.val[quarter] = vuzp1q_u8(first, second), high.val[quarter] = vuzp2q_u8(first, second);
      low.val[3 - quarter] = reversed(low.val[quarter]);
      high.val[3 - quarter] = reversed(high.val[quarter] ^ 0x80);
    }
    for (int t = 0; t < width_; t += 16, ring += 2 * bits_) {
      const Bytes index = labels(ring), lows = vqtbl4q_u8(low, index), highs = vqtbl4q_u8(high, index);
      put(Words(vzip1q_u8(lows, highs)));
      put(Words(vzip2q_u8(lows, highs)));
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
};

#include "kernels.inl"

}  // namespace

const Backend kNeon = backend("neon", [] { return true; });

}  // namespace gramlet
#endif
