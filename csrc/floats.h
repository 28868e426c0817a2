// Conversions to the output types, rounding to nearest even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

namespace gramlet {

enum class Output { kFloat32, kFloat16, kBfloat16 };

constexpr int output_bytes(Output output) { return output == Output::kFloat32 ? 4 : 2; }

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

inline uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x1ff);
  const int32_t magnitude = std::min<int32_t>(bits & 0x7fffffff, 0x47800000);  // 65536 becomes infinity
  // Adding 2^13 times the value's power of two makes the FPU round to the 10 bits that a half keeps.
  const int32_t exponent = std::max(magnitude & 0x7f800000, (127 - 14) << 23);
  const int32_t bias = exponent + (13 << 23);
  const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(bias);
  const int32_t half = std::bit_cast<int32_t>(sum) - bias + ((exponent >> 13) - ((127 - 14) << 10));
  return half | (bits >> 16 & 0x8000);
}

template <Output Type>
using Stored = std::conditional_t<Type == Output::kFloat32, float, uint16_t>;

template <Output Type>
inline Stored<Type> stored(float value) {
  if constexpr (Type == Output::kFloat32) return value;
  else if constexpr (Type == Output::kFloat16) return to_float16(value);
  else return to_bfloat16(value);
}

}  // namespace gramlet
