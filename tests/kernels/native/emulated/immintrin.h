// Stands in for the compiler's header, so that the AVX-512 source runs on any CPU through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#include "floats.h"

#define GRAMLET_EMULATED_INTRINSICS
#define __builtin_cpu_supports(feature) true
#define _mm512_stream_si512 _mm512_store_si512

// SIMDe 0.7 gives this the wrong arguments, and lacks those below.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

using SixteenBytes = int8_t __attribute__((vector_size(16)));
using SixteenShorts = int16_t __attribute__((vector_size(32)));
using SixteenInts = int32_t __attribute__((vector_size(64)));
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(bytes) __m512i(__builtin_convertvector(SixteenBytes(bytes), SixteenInts))
#endif
#ifndef _mm512_cvtepi16_epi32
#define _mm512_cvtepi16_epi32(shorts) __m512i(__builtin_convertvector(SixteenShorts(shorts), SixteenInts))
#endif
#ifndef _mm512_cvtps_ph
inline __m256i _mm512_cvtps_ph(__m512 floats, int) {
  SixteenShorts halves;
  for (int lane = 0; lane < 16; ++lane) halves[lane] = gramlet::to_float16(floats[lane]);
  return __m256i(halves);
}
#endif
