// A trellis program applied to rows of one width. docs/reference/format.md specifies the record.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace gramlet {

static_assert(std::endian::native == std::endian::little, "records are read as little-endian words");

constexpr int kLabelBits = 6;
constexpr int kLabels = 1 << kLabelBits;
constexpr int kMinWidth = 8;
constexpr int kMaxWidth = 16384;
constexpr int kMaxLevels = 4;
constexpr int kChunk = 32;             // values that a decoder produces at a time
constexpr uint16_t kCentred = 0x8000;  // in a gain's sign bit: add the head's mean

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Codec {
  using Alphabet = std::array<int8_t, kLabels>;

  int width, bits, window_bits;
  uint16_t multiplier, increment;
  Alphabet alphabet;
  int levels;  // records per row: 1, or more in a ladder
  std::array<int16_t, kMaxLevels> weights{};

  Codec(int width, int bits, int window_bits, uint16_t multiplier, uint16_t increment, Alphabet alphabet,
        const std::vector<int>& level_weights)
      : width(width), bits(bits), window_bits(window_bits), multiplier(multiplier), increment(increment),
        alphabet(alphabet), levels(int(level_weights.size())) {
    require(1 <= levels && levels <= kMaxLevels, "levels out of range");
    for (int level = 0, total = 0; level < levels; ++level) {
      require(0 < level_weights[level] && level_weights[level] <= 256 - total, "weights out of range");
      total += weights[level] = level_weights[level];  // so that a weighted sum of points fits 16 bits
    }
    require(kMinWidth <= width && width <= kMaxWidth, "width out of range");
    require(1 <= bits && bits <= 4, "bits out of range");
    require(2 * bits <= window_bits && bits + 4 <= window_bits && window_bits <= 16, "window out of range");
    require(window_bits <= bits * width, "window longer than the row");
    for (int label = 0; label < kLabels; ++label)
      require(alphabet[label] && alphabet[label] == -alphabet[kLabels - 1 - label], "alphabet not mirrored");
    code_bytes_ = (bits * width + 7) / 8, spare_bits_ = bits * width % 8;
    ring_bytes_ = (chunks() * bits * kChunk / 8 + 32 + 31) / 32 * 32;
  }

  int label(uint32_t window) const { return uint16_t(multiplier * window + increment) >> (16 - kLabelBits); }
  uint16_t window_mask() const { return uint16_t((1u << window_bits) - 1); }
  int code_bytes() const { return code_bytes_; }
  int record_bytes() const { return code_bytes_ + 2; }
  int chunks() const { return (width + kChunk - 1) / kChunk; }

  // A ring is a record's code followed by its own first bits. Decoders load up to 32 bytes at any chunk.
  int ring_bytes() const { return ring_bytes_; }

  void unroll(const uint8_t* record, int level, uint8_t* staged) const {
    unroll(record, staged + level * ring_bytes());
  }

  void unroll(const uint8_t* record, uint8_t* ring) const {
    if (code_bytes_ > 64) std::memcpy(ring, record, code_bytes_);
    else if (code_bytes_ >= 32) copy_ends<32>(record, ring);
    else if (code_bytes_ >= 16) copy_ends<16>(record, ring);
    else std::memcpy(ring, record, code_bytes_);
    const uint32_t first_bits = load<uint16_t>(record);
    if (spare_bits_ == 0) return store(ring + code_bytes_, first_bits);
    store<uint32_t>(ring + code_bytes_ - 1,
                    (record[code_bytes_ - 1] & ((1u << spare_bits_) - 1)) | first_bits << spare_bits_);
  }

 private:
  // Each end moves as one vector, which is quicker than memcpy even of a fixed size.
  template <int Bytes>
  void copy_ends(const uint8_t* record, uint8_t* ring) const {
    typedef uint8_t End __attribute__((vector_size(Bytes)));
    for (const int at : {0, code_bytes_ - Bytes}) {
      End end;
      std::memcpy(&end, record + at, Bytes), std::memcpy(ring + at, &end, Bytes);
    }
  }

  int code_bytes_, ring_bytes_;
  int spare_bits_;  // in the code's last byte, unless that is full
};

// The last run that starts at or before a row. The bisection is branch-free, since hashed ids are
// unpredictable.
inline size_t run_of(const std::vector<int64_t>& starts, int64_t row) {
  size_t run = 0;
  for (size_t span = starts.size(); span > 1; span -= span / 2)
    run += starts[run + span / 2] <= row ? span / 2 : 0;
  return run;
}

// One mean vector per run of rows. A table that is not centred has one run, of zeros.
struct Means {
  std::vector<int64_t> starts;
  std::vector<float> values;  // [runs, width]

  void check(int width) const {
    require(!starts.empty() && values.size() == starts.size() * width, "means have the wrong shape");
  }

  const float* of(int64_t row, int width) const { return values.data() + run_of(starts, row) * width; }
};

}  // namespace gramlet
