// zlib's CRC-32, sixteen bytes a step. The plug-in must load where no zlib is installed.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "../codec.h"

namespace gramlet {

// [n][b]: the remainder of byte b followed by n zero bytes.
inline constexpr auto kCrcTables = [] {
  constexpr uint32_t kPolynomial = 0xEDB88320;
  std::array<std::array<uint32_t, 256>, 16> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1 ? kPolynomial : 0);
      table[byte] = remainder;
    }
  }
  return tables;
}();

inline uint32_t crc32(std::span<const uint8_t> bytes) {
  uint32_t crc = ~0u;
  for (; bytes.size() >= 16; bytes = bytes.subspan(16)) {
    const uint32_t head = crc ^ load<uint32_t>(bytes.data());
    crc = 0;
    for (int at = 4; at < 16; ++at) crc ^= kCrcTables[15 - at][bytes[at]];
    for (int at = 0; at < 4; ++at) crc ^= kCrcTables[15 - at][head >> 8 * at & 0xFF];
  }
  for (const uint8_t byte : bytes) crc = crc >> 8 ^ kCrcTables[0][(crc ^ byte) & 0xFF];
  return ~crc;
}

}  // namespace gramlet
