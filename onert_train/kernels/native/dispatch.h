/* Chooses the instruction set and spreads a loop over the calling thread's team. */
#include "team.h"

static const Loops *usable[3]; /* the best first */
static int usable_count, preferred;
static _Thread_local int team_size = 1;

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

typedef struct {
    Loop *loop;
    const void *job;
    int parts;
    uintptr_t memory; /* for each part, its sums and then its taps */
    size_t bytes, sum_bytes;
} Spread;

static void do_part(void *context, int part) {
    const Spread *s = context;
    uintptr_t mine = s->memory + part * s->bytes;
    s->loop(s->job, (Share){part, s->parts, (float *)mine, (void *)(mine + s->sum_bytes)});
}

/* Runs without the interpreter lock. Returns 0 if memory ran out. */
static int spread(Loop *loop, const void *job, Needs needs) {
    Spread s = {loop, job, (int)fmin(team_size, 1 + needs.work / 16384)};
    s.sum_bytes = (needs.sum_count * sizeof(float) + 63) / 64 * 64;
    s.bytes = s.sum_bytes + (needs.taps * sizeof(Tap) + 63) / 64 * 64;
    char *allocated = s.bytes ? calloc(s.parts * s.bytes + 64, 1) : NULL;
    if (s.bytes && !allocated) return 0;
    s.memory = ((uintptr_t)allocated + 63) / 64 * 64;
    share_work(do_part, &s, s.parts);
    for (int part = 0; needs.total && part < s.parts; part++) {
        const float *sums = (float *)(s.memory + part * s.bytes);
        for (Index i = 0; i < needs.sum_count; i++) needs.total[i] += sums[i];
    }
    free(allocated);
    return 1;
}
