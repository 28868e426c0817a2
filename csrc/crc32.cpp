#include "crc32.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "codec.h"

namespace gramlet {
namespace {

// A remainder has the highest power of x in its lowest bit.
constexpr uint32_t times_power(uint32_t remainder, int exponent) {
  while (exponent--) remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
  return remainder;
}

// [n][b]: the remainder of byte b followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 16> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) table[byte] = remainder = times_power(remainder, 8);
  }
  return tables;
}();

uint32_t divide(uint32_t remainder, std::span<const uint8_t> bytes) {
  for (; bytes.size() >= 16; bytes = bytes.subspan(16)) {
    const uint32_t head = remainder ^ load<uint32_t>(bytes.data());
    remainder = 0;
    for (int at = 4; at < 16; ++at) remainder ^= kTables[15 - at][bytes[at]];
    for (int at = 0; at < 4; ++at) remainder ^= kTables[15 - at][head >> 8 * at & 0xFF];
  }
  for (const uint8_t byte : bytes) remainder = remainder >> 8 ^ kTables[0][(remainder ^ byte) & 0xFF];
  return remainder;
}

#if defined(__x86_64__)
constexpr size_t kLine = 64;

// Carry-less products move a line 512 bits on, where it joins the next, without changing the remainder.
[[gnu::target("pclmul")]] uint32_t fold_and_divide(uint32_t remainder, std::span<const uint8_t> bytes) {
  constexpr int64_t kFar = times_power(1u << 31, 512 + 32), kNear = times_power(1u << 31, 512 - 32);
  const __m128i onward = _mm_set_epi64x(kNear << 1, kFar << 1);
  __m128i line[4];
  std::memcpy(line, bytes.data(), kLine);
  line[0] ^= _mm_cvtsi32_si128(remainder);
  for (bytes = bytes.subspan(kLine); bytes.size() >= kLine; bytes = bytes.subspan(kLine))
    for (int i = 0; i < 4; ++i)
      line[i] = _mm_clmulepi64_si128(line[i], onward, 0x00) ^ _mm_clmulepi64_si128(line[i], onward, 0x11) ^
                _mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes[16 * i]));
  return divide(divide(0, {reinterpret_cast<const uint8_t*>(line), kLine}), bytes);
}
#endif

}  // namespace

uint32_t crc32(std::span<const uint8_t> bytes, uint32_t before) {
#if defined(__x86_64__)
  if (bytes.size() >= kLine && __builtin_cpu_supports("pclmul")) return ~fold_and_divide(~before, bytes);
#endif
  return ~divide(~before, bytes);
}

}  // namespace gramlet
