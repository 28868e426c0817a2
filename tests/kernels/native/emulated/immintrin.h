// Stands in for the compiler's header, so that the AVX-512 source runs on any CPU through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define GRAMLET_EMULATED_INTRINSICS
#define __builtin_cpu_supports(feature) true
#define _mm512_stream_si512 _mm512_store_si512
