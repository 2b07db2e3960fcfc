#ifdef __x86_64__
#include <immintrin.h>
#define TABLE avx2_loops
#define NAME "AVX2"
#define TARGET "avx2,fma"
#define LANES 8
#define ROWS 6
#define VECTORS 2

#define FIRST(count) _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_FIRST(from, count) _mm256_maskload_ps(from, FIRST(count))
#define STORE_FIRST(to, x, count) _mm256_maskstore_ps(to, FIRST(count), x)
#define LOAD_FOURS(from, step) _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)), _mm_loadu_ps((from) + (step)), 1)
#define MULTIPLY_ADD _mm256_fmadd_ps
#define MAX _mm256_max_ps
#define MIN _mm256_min_ps
#define ROUND(x) _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define ADD_AT_ONCE(sum, term) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term))
#define PAIR_PRODUCTS(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#include "variant.h"
#endif
