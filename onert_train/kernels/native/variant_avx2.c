#ifdef __x86_64__
#define TABLE avx2_loops
#define NAME "AVX2"
#define TARGET "avx2,fma"
#define LANES 8
#define ROWS 6
#include "variant.h"
#endif
