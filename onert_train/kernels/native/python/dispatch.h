/* Chooses the instruction set, and cuts a loop into parts for the calling thread's team. */
#include "processor.h"
#include "system.h"
#include "pace.h"
#include "team.h"

static const Loops *usable[3]; /* the best first */
static int usable_count, preferred;
int has_vnni;

static void find_instruction_sets(void) {
#ifdef __x86_64__
    const Features has = features();
#ifndef EMULATE_AVX512
    if (has.avx512)
#endif
        usable[usable_count++] = &avx512_loops;
    if (has.avx2) usable[usable_count++] = &avx2_loops;
    has_vnni = has.vnni;
#endif
    usable[usable_count++] = &baseline_loops;
}

static const Loops *widest(void) { return usable[preferred]; }

/* A vector that a row ends in is slower than a whole one, so a narrower one that fits is faster. */
static const Loops *fitting(Index channels) {
    for (int i = preferred; i < usable_count; i++)
        if (channels % usable[i]->lanes == 0 && usable[i]->lanes * 2 >= widest()->lanes) return usable[i];
    return widest();
}

/* The threads that this one was given, and those that have since been lent to it. */
static _Thread_local int team_size = 1, borrowed;
static atomic_int spare_threads;

static void forget_teams(void) { set_own_pointer(NULL), spare_threads = 0; }

typedef struct {
    float *data; /* or NULL */
    Index count;
} Total;

typedef struct {
    double work;     /* about the cells touched; small jobs are not worth waking threads for */
    Index scratch;   /* floats for each thread */
    int is_coarse;   /* each further part repeats some work, so there is only one for each thread */
    Total totals[2]; /* what the parts add to, in their order */
} Needs;

/* How a sum is cut decides its last bits, so that must not follow who happens to be idle. */
static int count_parts(const Needs *needs, int members) {
    const int sums = needs->totals[0].data || needs->totals[1].data;
    const int threads = sums ? team_size : members, wanted = fmin(MOST_PARTS, 1 + needs->work / 16384);
    const int each = needs->is_coarse || (threads == 1 && !sums) ? 1 : sums ? 2 : 4;
    return wanted < threads ? wanted : threads * smaller(each, larger(1, wanted / (8 * threads)));
}

typedef struct {
    Loop *loop;
    const void *job;
    const Total *totals;
    int parts;
    Pace *pace;            /* if the parts follow it */
    float *scratch, *sums; /* by member, and by part after the first */
    Index scratch_step, first_sums, sum_step;
} Spread;

static float *sums_of(const Spread *s, int part, int which) {
    if (!part || !s->totals[which].data) return s->totals[which].data;
    return s->sums + (part - 1) * s->sum_step + which * s->first_sums;
}

static void do_part(void *context, int part, int member) {
    const Spread *s = context;
    if (part && s->sum_step) memset(s->sums + (part - 1) * s->sum_step, 0, s->sum_step * sizeof(float));
    Share share = {s->parts, part * WHOLE / s->parts, (part + 1) * WHOLE / s->parts,
                   {sums_of(s, part, 0), sums_of(s, part, 1)}, s->scratch + member * s->scratch_step};
    if (!s->pace) return s->loop(s->job, share);
    share.start = s->pace->edges[part], share.stop = s->pace->edges[part + 1];
    const double started = now();
    s->loop(s->job, share);
    s->pace->members[part].seconds = member == part ? now() - started : 0;
}

static Index room_for(Total total) { return total.data ? round_up(total.count, 16) : 0; }

static float *grown(Memory *memory, Index count) {
    if (memory->data && memory->count >= count) return memory->data;
    release(memory->data);
    memory->count = round_up(count + 1, 1024);
    return memory->data = allocate(4096, memory->count * sizeof(float));
}

/* Runs without the interpreter lock. Returns 0 if memory ran out. */
static int spread(Loop *loop, const void *job, const Needs *needs) {
    if (spare_threads > 0) borrowed += atomic_exchange(&spare_threads, 0);
    const int most = smaller(team_size + borrowed, MOST_MEMBERS), parts = count_parts(needs, most);
    Team *team = team_of(parts > 1 ? most : 1);
    if (!team) return 0;
    const int members = parts > 1 ? smaller(most, team->members) : 1;
    Spread s = {loop, job, needs->totals, parts, .first_sums = room_for(needs->totals[0])};
    s.sum_step = s.first_sums + room_for(needs->totals[1]);
    /* A member's scratch starts at the same place in loop after loop, and so stays in its cache. */
    s.scratch_step = team->scratch_step = larger(team->scratch_step, round_up(needs->scratch, 1024));
    s.scratch = grown(&team->scratch, members * s.scratch_step);
    s.sums = grown(&team->sums, (parts - 1) * s.sum_step);
    if (!s.scratch || !s.sums) return free_memory(team), 0;
    if (parts == members && parts > 1 && !s.sum_step && needs->work > LEAST_PACED) cut_by_pace(s.pace = &team->pace, parts);
    share_work(team, members, do_part, &s, parts);
    if (s.pace) learn_pace(s.pace);
    for (int which = 0; which < 2; which++)
        for (int part = 1; needs->totals[which].data && part < parts; part++) {
            const float *sums = sums_of(&s, part, which);
            for (Index i = 0; i < needs->totals[which].count; i++) needs->totals[which].data[i] += sums[i];
        }
    return 1;
}
