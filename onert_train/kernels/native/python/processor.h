/* What threads need of the processor itself. A library that is loaded later may change how a thread
 * rounds and flushes, and all who share a loop must do that alike. */
#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    int avx2, avx512, vnni;
} Features;

/* `__builtin_cpu_supports` needs a runtime library that clang does not link on Windows. */
static Features features(void) {
    unsigned a, b, c, d, saved;
    enum { WITH_AVX = 0x06, WITH_AVX512 = 0xe6 }; /* the registers that the system keeps for a thread */
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA;
    const unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW | bit_BMI2;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return (Features){0};
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (saved & WITH_AVX) != WITH_AVX) return (Features){0};
    const int avx512 = (saved & WITH_AVX512) == WITH_AVX512 && (b & wide) == wide;
    return (Features){!!(b & bit_AVX2), avx512, avx512 && c & bit_AVX512VNNI};
}

static void relax(void) { __builtin_ia32_pause(); } /* leaves the core to its other hardware thread */
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("yield"); }
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
#else
static void relax(void) {}
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif
