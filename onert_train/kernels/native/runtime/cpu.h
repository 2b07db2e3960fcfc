/* Processor-specific primitives: detection of x86 features, the spin-wait hint, and the floating-point
 * control register.
 *
 * A library that is loaded later may change how one thread rounds and flushes denormals. All threads
 * that share a kernel must do that alike, so the thread pool copies `float_mode` between them. */

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    int avx2, avx512, vnni;
} CpuFeatures;

/* Returns the instruction sets that both the processor and the operating system support.
 * `__builtin_cpu_supports` needs a runtime library that clang does not link on Windows. */
static CpuFeatures detect_cpu_features(void) {
    unsigned a, b, c, d, xcr0;
    enum { WITH_AVX = 0x06, WITH_AVX512 = 0xe6 }; /* register state that the OS must save */
    const unsigned avx_bits = bit_OSXSAVE | bit_AVX | bit_FMA;
    const unsigned avx512_bits = bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW | bit_BMI2;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & avx_bits) != avx_bits) return (CpuFeatures){0};
    __asm__("xgetbv" : "=a"(xcr0), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (xcr0 & WITH_AVX) != WITH_AVX) {
        return (CpuFeatures){0};
    }
    const int avx512 = (xcr0 & WITH_AVX512) == WITH_AVX512 && (b & avx512_bits) == avx512_bits;
    return (CpuFeatures){!!(b & bit_AVX2), avx512, avx512 && c & bit_AVX512VNNI};
}

static void spin_pause(void) { __builtin_ia32_pause(); } /* yields to the core's other hardware thread */
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3fu; }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
static void spin_pause(void) { __asm__ volatile("yield"); }
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
#else
static void spin_pause(void) {}
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif
