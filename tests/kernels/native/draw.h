// Seeded random programs, bases, rows and records. Every compiler and CPU draws the same.
#pragma once

#include <random>

#include "table.h"

namespace gramlet {

constexpr int kFirstRow = 100, kRows = 37;  // of every table

// What Basis is made from.
struct BasisParts {
  int code_bytes;
  std::vector<int> edges;
  std::vector<Ring> rings;
  std::vector<int64_t> starts;
  std::vector<int8_t> entries;
  std::vector<float> scales;

  Basis build() const { return {code_bytes, edges, rings, starts, entries, scales}; }
};

class Draw {
 public:
  int below(int bound) { return random_() % bound; }
  float noise() { return float(below(2001) - 1000) / 512; }

  std::vector<float> noise(size_t count, float scale = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = noise() * scale;
    return values;
  }

  Codec codec(int width, int bits, int longest, int most_levels = kMaxLevels) {
    Codec::Alphabet alphabet;
    for (int label = 0; label < kLabels / 2; ++label)
      alphabet[label] = -(alphabet[kLabels - 1 - label] = 1 + below(127));
    const int window_bits = std::min(std::max(bits + 4, longest - below(3)), bits * width);
    const uint16_t multiplier = below(1 << 16), increment = below(1 << 16);
    std::vector<int> weights(below(2) ? 1 + below(most_levels) : 1);
    for (int& weight : weights) weight = 1 + below(256 / weights.size());
    return {width, bits, window_bits, multiplier, increment, alphabet, weights};
  }

  // Rings overlap and leave gaps as they fall. Only short windows are quick to encode.
  BasisParts basis(int width, int slices, int runs, bool short_windows) {
    BasisParts parts{0, {0}, {}, {0, kFirstRow + 9, kFirstRow + 10}, {}, {}};
    parts.starts.resize(runs);
    for (int edge = 8; edge + kMinWidth <= width; edge += 8)
      if (below(width) < 32) parts.edges.push_back(edge);
    parts.edges.push_back(width);

    const int stretches = parts.edges.size() - 1, levels = 1 + below(kMaxLevels);
    for (int level = 0; level < levels; ++level) {
      int bytes = below(2) - (level == 0);  // sometimes, a record ends with its last weight
      for (int rings = 1 + below(3); rings--;) {
        const int first = below(stretches), last = first + below(stretches - first), bits = 1 + below(4);
        const int start = parts.edges[first], size = parts.edges[last + 1] - start;
        parts.rings.push_back({codec(size, bits, short_windows ? bits + 5 : 16, 1), level, start});
        bytes += parts.rings.back().codec.code_bytes() + 1;
      }
      parts.code_bytes = std::max(parts.code_bytes, bytes);
    }
    parts.entries.resize(size_t(runs) * slices * width * width);
    for (int8_t& entry : parts.entries) entry = below(2 * kMaxEntry + 1) - kMaxEntry;
    parts.scales = noise(size_t(runs) * slices * stretches * width, 1.0f / 1024);
    return parts;
  }

  Search search(int width) { return {50, width < 32 ? 0 : 1 + below(80), below(2) == 1}; }

  Means means(int width, int runs = 3) {
    Means means{{0, kFirstRow + 5, kFirstRow + 20}, noise(runs * width, 0.125f)};
    means.starts.resize(runs);
    return means;
  }

  // The first id, the last and one that no table holds are among them.
  ExactRows exact_rows(int width) {
    if (below(2)) return {};
    return {{3, kFirstRow, kFirstRow + 1 + below(kRows - 2), kFirstRow + kRows - 1}, noise(4 * width)};
  }

  std::vector<float> rows(int width) {
    constexpr float kScales[] = {1, 1, 1, 0, 1e-42f, 1e-20f, 1e38f};
    std::vector<float> rows(kRows * width);
    for (size_t at = 0; at < rows.size(); ++at) rows[at] = noise() * kScales[at / width % 7];
    return rows;
  }

  // [kRows, levels, slices, record bytes], with any gain but NaN, whose bits no standard fixes.
  std::vector<uint8_t> records(const CodeShape& shape, int slices) {
    std::vector<uint8_t> records(size_t(kRows) * shape.levels * slices * shape.record_bytes);
    for (uint8_t& byte : records) byte = below(256);
    for (size_t end = records.size(); end; end -= shape.record_bytes) records[end - 1] &= 0xfe;
    return records;
  }

 private:
  std::mt19937 random_{1};
};

}  // namespace gramlet
