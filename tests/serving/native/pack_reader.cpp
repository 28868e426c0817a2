// The plug-in without ggml, for sanitizers.
//   pack_reader rows DESCRIPTOR < int32 ids > float32 rows
//   pack_reader fuzz DESCRIPTOR       prints how many damaged descriptors were refused, and how many served
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "crc32.h"
#include "ggml/pack.h"

using namespace gramlet;

namespace {

std::vector<uint8_t> all_of(std::istream& in) { return {std::istreambuf_iterator<char>(in), {}}; }

void print_rows(const Pack& pack) {
  const auto bytes = all_of(std::cin);
  const std::span ids(reinterpret_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t));
  std::vector<float> rows(ids.size() * pack.width());
  pack.lookup(ids, rows.data());
  std::cout.write(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(float));
}

// The checksum is mended each time, or it alone would refuse everything.
void fuzz(const std::vector<uint8_t>& original) {
  constexpr int64_t kAwkward[] = {0, 1, 2, -1, 5, 8, 17, 64, 255, 16384, INT32_MAX, INT64_MAX, INT64_MIN};
  std::mt19937 random(0);
  int refused = 0, served = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    auto bytes = original;
    for (int faults = 1 + random() % 2; faults > 0; --faults) {
      uint8_t* at = &bytes[random() % (bytes.size() - sizeof(int64_t))];
      if (random() % 2) store(at, kAwkward[random() % std::size(kAwkward)]);
      else *at += random() % 2 ? 1 : -1;
    }
    if (random() % 16 == 0) bytes.resize(4 + random() % bytes.size());
    store(&bytes[bytes.size() - 4], crc32(std::span(bytes).first(bytes.size() - 4)));
    try {
      const Pack pack(parse_descriptor(bytes));
      const int32_t ids[] = {0, int32_t(pack.rows() - 1), int32_t(random() % pack.rows())};
      std::vector<float> rows(std::size(ids) * pack.width());
      pack.lookup(ids, rows.data());
      ++served;
    } catch (const std::exception&) {
      ++refused;
    }
  }
  std::cout << refused << ' ' << served;
}

}  // namespace

int main(int, char** arguments) try {
  if (std::ifstream file(arguments[2]); arguments[1] == std::string("fuzz")) fuzz(all_of(file));
  else print_rows(Pack(read_descriptor(arguments[2])));
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 3;
}
