// Encodes or looks up some rows, and does nothing else that grows with their number.
// Usage: work ISA encode|float32|float16|bfloat16 ROWS SEAM INPUT_RMS WINDOW_BITS MULTIPLIER INCREMENT
// POINTS...
#include <random>

#include "table.h"

using namespace gramlet;

int main(int, char** words) {
  constexpr int kWidth = 256, kMostRows = 512;
  const auto number = [&](int at) { return std::stoi(words[at]); };
  const Backend& backend = backend_named(words[1]);
  const std::string task = words[2];
  const int rows = std::min(number(3), kMostRows);
  Codec::Alphabet alphabet;
  for (int label = 0; label < kLabels; ++label) alphabet[label] = number(9 + label);
  const Codec codec(kWidth, 2, number(6), number(7), number(8), alphabet, {1});
  const Means means{{0}, std::vector<float>(kWidth)};

  std::minstd_rand random;
  std::vector<float> values(kMostRows * kWidth);
  std::vector<uint8_t> records(kMostRows * codec.record_bytes(), 0x3c);
  if (task == "encode") {
    std::normal_distribution<float> gaussian;
    for (float& value : values) value = gaussian(random);
    const Search search{std::stof(words[5]), number(4), true};
    std::vector<double> squares(2 * kMostRows);
    EncodeJob job{codec, search, means, values.data(), 0, rows, records.data(), squares.data()};
    encode(backend, job, 1);
  } else {
    std::vector<int64_t> ids(kMostRows);
    for (int64_t& id : ids) id = random() % kMostRows;
    const Table table(backend, codec, means, {Tier({records}, codec.record_bytes(), 0)},
                      {0, kMostRows, false});
    const Output output = task == "float32"   ? Output::kFloat32
                          : task == "float16" ? Output::kFloat16
                                              : Output::kBfloat16;
    table.lookup({rows, {ids.data(), true}, {}, 1, false}, output, values.data(), 1);
  }
}
