#ifdef __x86_64__
#define TABLE avx2_loops
#define NAME "AVX2"
#define TARGET "avx2,fma"
#define LANES 8
#define ROWS 6
#define CLAMP(x, low, high) _mm256_min_ps(high, _mm256_max_ps(low, x))
#include <immintrin.h>
#include "variant.h"
#endif
