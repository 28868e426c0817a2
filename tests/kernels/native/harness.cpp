// Runs every backend on seeded random programs, rows, records and ids, and prints a digest for each.
// Buffers have their exact size, so that a sanitizer sees any stray access.
#include <cstdio>
#include <random>

#include "table.h"

using namespace gramlet;

namespace {

class Exercise {
 public:
  explicit Exercise(const Backend& backend) : backend_(backend) {}

  uint64_t run() {
    for (int width : {8, 9, 15, 31, 32, 33, 63, 64, 127, 160, 256, 257, 1000})
      for (int bits = 1; bits <= 4; ++bits) {
        const Codec coded = random_codec(width, bits, bits + 5);
        const Means means = random_means(width);
        look_up(coded, means, encode_random_rows(coded, means));
        const Codec any = random_codec(width, bits, 16);
        look_up(any, means, random_records(any));
      }
    const Codec widest = random_codec(kMaxWidth, 4, 16);
    const Means means = random_means(kMaxWidth);
    look_up(widest, means, random_records(widest), 300);  // streamed, on two threads
    return digest_;
  }

 private:
  static constexpr int kPartRows = 16, kRows = 37, kFirstRow = 100;

  int below(int bound) { return random_() % bound; }
  float noise() { return float(below(2001) - 1000) / 512; }

  void absorb(const void* data, size_t bytes) {
    for (size_t at = 0; at < bytes; ++at)
      digest_ = (digest_ ^ static_cast<const uint8_t*>(data)[at]) * 0x100000001b3;
  }

  Codec random_codec(int width, int bits, int longest) {
    Codec::Alphabet alphabet;
    for (int label = 0; label < kLabels / 2; ++label)
      alphabet[label] = -(alphabet[kLabels - 1 - label] = 1 + below(127));
    const int window_bits = std::min(std::max(bits + 4, longest - below(3)), bits * width);
    const uint16_t multiplier = below(1 << 16), increment = below(1 << 16);
    std::vector<int> weights(1 + below(kMaxLevels) * below(2));
    for (int& weight : weights) weight = 1 + below(256 / weights.size());
    return {width, bits, window_bits, multiplier, increment, alphabet, weights};
  }

  Means random_means(int width) {
    Means means{{0, kFirstRow + 5, kFirstRow + 20}, std::vector<float>(3 * width)};
    for (float& value : means.values) value = noise() / 8;
    return means;
  }

  std::vector<uint8_t> encode_random_rows(const Codec& codec, const Means& means) {
    constexpr float kScales[] = {1, 1, 1, 0, 1e-42f, 1e-20f, 1e38f};
    std::vector<float> rows(kRows * codec.width);
    for (size_t at = 0; at < rows.size(); ++at) rows[at] = noise() * kScales[at / codec.width % 7];
    std::vector<uint8_t> records(kRows * codec.levels * codec.record_bytes());
    std::vector<double> squares(kRows * (1 + codec.levels));
    const Search search{50, codec.width < 32 ? 0 : 1 + below(80), below(2) == 1};
    EncodeJob job{codec, search, means, rows.data(), kFirstRow, kRows, records.data(), squares.data()};
    encode(backend_, job, 1 + below(3));
    absorb(records.data(), records.size());
    absorb(squares.data(), squares.size() * sizeof(double));
    return records;
  }

  std::vector<uint8_t> random_records(const Codec& codec) {
    std::vector<uint8_t> records(kRows * codec.levels * codec.record_bytes());
    for (uint8_t& byte : records) byte = below(256);
    // Any gain but NaN, whose bits no standard fixes.
    for (int row = 1; row <= kRows * codec.levels; ++row) records[row * codec.record_bytes() - 1] &= 0xfe;
    return records;
  }

  void look_up(const Codec& codec, const Means& means, const std::vector<uint8_t>& records, int count = 45) {
    const int size = codec.record_bytes(), row_bytes = codec.levels * size;
    std::vector<std::vector<uint8_t>> parts[2];
    std::vector<Tier> tiers;
    for (int tier = 0; tier < std::min(2, codec.levels); ++tier) {
      const int skipped = tier * size, kept = tier ? row_bytes - size : size;
      for (int first = 0; first < kRows; first += kPartRows) {
        auto& part = parts[tier].emplace_back(std::min(kPartRows, kRows - first) * kept);
        for (size_t row = 0; row < part.size() / kept; ++row)
          std::memcpy(&part[row * kept], &records[(first + row) * row_bytes + skipped], kept);
      }
      tiers.push_back({{parts[tier].begin(), parts[tier].end()}, size_t(kept), kFirstRow, below(2) == 1});
    }
    std::vector<int64_t> ids = {
        INT64_MIN, INT64_MAX, -1, 0, kFirstRow - 1, kFirstRow + kRows, (1ll << 32) + kFirstRow};
    while (int(ids.size()) < count) ids.push_back(kFirstRow + ids.size() % kRows);

    std::vector<int32_t> levels(count);
    for (int32_t& level : levels) level = 1 + below(codec.levels);
    const Request first{count, {ids.data(), true}, {}, 1, false};
    const Request deeper{count, first.ids, {levels.data(), false}, 1, true};

    const Table shard(backend_, codec, means, tiers, {kFirstRow, kFirstRow + kRows, true});
    shard.prefetch(deeper);
    for (Output output : {Output::kFloat32, Output::kFloat16, Output::kBfloat16}) {
      const size_t bytes = size_t(count) * codec.width * output_bytes(output);
      void* out = operator new(bytes, std::align_val_t(64));
      for (const Request& request : {first, deeper}) {
        shard.lookup(request, output, out, 2);
        absorb(out, bytes);
      }
      operator delete(out, std::align_val_t(64));
    }
  }

  const Backend& backend_;
  std::mt19937 random_{1};
  uint64_t digest_ = 0xcbf29ce484222325;
};

}  // namespace

int main() {
  for (const Backend* backend : supported_backends())
    std::printf("%s %016llx\n", backend->name, static_cast<unsigned long long>(Exercise(*backend).run()));
}
