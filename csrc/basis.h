// Rows that are coded in other coordinates, at uneven rates. See docs/reference/format.md.
#pragma once

#include <algorithm>
#include <span>

#include "codec.h"

namespace gramlet {

constexpr int kMaxBasisWidth = 4096;
constexpr int kMaxRings = 128;
constexpr int kMaxEntry = 63;  // of a matrix. Two of their products with a point fit 16 bits, offset and all
constexpr int kEntryOffset = 64;    // x86 multiplies unsigned bytes by signed ones
constexpr int kPanel = 16;          // columns whose entries lie together
constexpr int kColumnPadding = 64;  // the widest tile of any instruction set
constexpr int kUnitWeight = 0xa0;

// A ring's weight is a float with 4 bits each of exponent and mantissa.
constexpr int32_t kWeightBias = (127 << 4) - kUnitWeight;
inline float from_weight(int byte) { return std::bit_cast<float>((byte + kWeightBias) << 19); }
inline int to_weight(float value) {
  return std::clamp(int32_t((std::bit_cast<uint32_t>(value) + (1u << 18)) >> 19) - kWeightBias, 0, 255);
}

// One code within a record, for `codec.width` coordinates from `start` on.
struct Ring {
  Codec codec;
  int level, start;  // both from 0

  // Basis works these out, in bytes.
  int code_at = 0, weight_at = 0;  // in its level's record. The very first ring stores no weight
  int staged_at = 0;               // in a staged row, where its weight as a float follows the unrolled code

  int stop() const { return start + codec.width; }
  float weight(const uint8_t* staged) const { return load<float>(staged + staged_at + codec.ring_bytes()); }
};

class Basis {
 public:
  // matrices: [runs, slices, width, width], by coordinate and then by column; scales: [runs, slices,
  // stretches, width]. A stretch is the coordinates between two `edges`.
  Basis(int code_bytes, std::vector<int> edges, std::vector<Ring> rings, std::vector<int64_t> starts,
        std::span<const int8_t> matrices, std::span<const float> scales);

  int width, levels, slices;
  std::vector<int> edges;
  std::vector<Ring> rings;      // level by level
  std::vector<int64_t> starts;  // the first row of each run

  int code_bytes() const { return code_bytes_; }
  int record_bytes() const { return code_bytes_ + 2; }
  int ring_bytes() const { return level_bytes_; }  // of one staged level
  int columns() const { return (width + kColumnPadding - 1) / kColumnPadding * kColumnPadding; }
  int quads() const { return (width + 3) / 4; }

  void unroll(const uint8_t* record, int level, uint8_t* staged) const {
    for (const Ring& ring : rings) {
      if (ring.level != level) continue;
      ring.codec.unroll(record + ring.code_at, staged + ring.staged_at);
      const int weight = &ring == rings.data() ? kUnitWeight : record[ring.weight_at];
      store(staged + ring.staged_at + ring.codec.ring_bytes(), from_weight(weight));
    }
  }

  // Offset entries as [columns / kPanel, quads, kPanel, 4]: four coordinates of a column lie side by side.
  const uint8_t* panels(int matrix) const {
    return reinterpret_cast<const uint8_t*>(panels_.data()) + size_t(matrix) * columns() * quads() * 4;
  }
  const float* scales(int matrix, int stretch) const {
    return scales_.data() + (size_t(matrix) * (edges.size() - 1) + stretch) * columns();
  }

 private:
  struct alignas(kPanel * 4) Quad {  // one cache line
    uint8_t entries[kPanel][4];
  };

  void place_rings();

  int code_bytes_, level_bytes_ = 0;
  std::vector<Quad> panels_;
  std::vector<float> scales_;
};

}  // namespace gramlet
