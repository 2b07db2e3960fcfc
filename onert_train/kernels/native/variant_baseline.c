/* 128-bit vectors, which every 64-bit processor has. Arm has twice the registers. */
#define TABLE baseline_loops
#define LANES 4
#ifdef __aarch64__
#define NAME "NEON"
#define ROWS 8
#else
#define NAME "baseline"
#define ROWS 4
#endif
#include "variant.h"
