// zlib's CRC-32. The plug-in must load where no zlib is installed.
#pragma once

#include <cstdint>
#include <span>

namespace gramlet {

// `before` is the CRC-32 of the bytes that came before these.
uint32_t crc32(std::span<const uint8_t> bytes, uint32_t before = 0);

}  // namespace gramlet
