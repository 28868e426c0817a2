// Stands in for the compiler's header, so that the AVX-512 source runs on any CPU through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define GRAMLET_EMULATED_INTRINSICS
#define __builtin_cpu_supports(feature) true
#define _mm512_stream_si512 _mm512_store_si512

// SIMDe 0.7 gives the first of these the wrong arguments, and lacks the second.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#ifndef _mm512_cvtepi8_epi32
inline __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  using Words = int32_t __attribute__((vector_size(64)));
  return __m512i(__builtin_convertvector(Bytes(bytes), Words));
}
#endif
