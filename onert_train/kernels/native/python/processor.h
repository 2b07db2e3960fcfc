/* What threads need of the processor itself. A library that is loaded later may change how a thread
 * rounds and flushes, and all who share a loop must do that alike. */
#if defined(__x86_64__)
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
