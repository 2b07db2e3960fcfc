/* Chooses the instruction set and spreads a loop over the calling thread's team. */
#include <pthread.h>

static const Loops *usable[3]; /* the best first */
static int usable_count, preferred;
static _Thread_local int team = 1;
static int teams_started, teams_lost;

/* OpenMP's threads do not survive a fork, and waiting for them would hang the child. */
static void after_fork(void) { teams_lost = teams_started; }

static void find_instruction_sets(void) {
#ifdef __x86_64__
#ifndef EMULATE_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
#endif
        usable[usable_count++] = &avx512_loops;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        usable[usable_count++] = &avx2_loops;
#endif
    usable[usable_count++] = &baseline_loops;
    pthread_atfork(NULL, NULL, after_fork);
}

static const Loops *widest(void) { return usable[preferred]; }

/* Channels beyond the last whole vector go one by one, so a narrower vector that fits is faster. */
static const Loops *fitting(Index channels) {
    for (int i = preferred; i < usable_count; i++)
        if (channels % usable[i]->lanes == 0) return usable[i];
    return usable[usable_count - 1];
}

typedef struct {
    double work;    /* about the cells touched; small jobs are not worth waking threads for */
    Index taps;     /* room that each thread needs for them */
    Index sum_count;
    float *total;   /* receives the threads' sums, in a fixed order; may be NULL */
} Needs;

/* Runs without the interpreter lock. Returns 0 if memory ran out. */
static int spread(Loop *loop, const void *job, Needs needs) {
    int parts = teams_lost ? 1 : (int)fmin(team, 1 + needs.work / 16384);
    size_t sum_bytes = (needs.sum_count * sizeof(float) + 63) / 64 * 64;
    size_t bytes = sum_bytes + (needs.taps * sizeof(Tap) + 63) / 64 * 64;
    char *allocated = bytes ? calloc(parts * bytes + 64, 1) : NULL;
    if (bytes && !allocated) return 0;
    uintptr_t memory = ((uintptr_t)allocated + 63) / 64 * 64;
    if (parts == 1) {
        loop(job, (Share){0, 1, (float *)memory, (void *)(memory + sum_bytes)});
    } else {
        teams_started = 1;
#pragma omp parallel for num_threads(team) schedule(static, 1)
        for (int part = 0; part < parts; part++) {
            uintptr_t mine = memory + part * bytes;
            loop(job, (Share){part, parts, (float *)mine, (void *)(mine + sum_bytes)});
        }
    }
    for (int part = 0; needs.total && part < parts; part++) {
        const float *sums = (float *)(memory + part * bytes);
        for (Index i = 0; i < needs.sum_count; i++) needs.total[i] += sums[i];
    }
    free(allocated);
    return 1;
}
