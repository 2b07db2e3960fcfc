/* Helper threads that share the parts of one loop with the thread that owns them.
 *
 * Each member starts on its own run of the parts, so that it meets the same memory in loop after
 * loop, and then takes what others have not begun. The owner thus never waits for a thread that the
 * system has not scheduled. OpenMP's barrier does, and on a busy machine that made small models
 * many times slower. For the same reason a child of fork, which has no helpers, still works. */
#include <stdatomic.h>

enum { MOST_PARTS = 4 * MOST_MEMBERS };
enum { PATIENCE = 500 }; /* rounds that an idle helper looks for work before it sleeps */

typedef void Work(void *context, int part, int member);

typedef union {
    uint64_t bits;
    struct {
        uint32_t round;
        uint16_t parts, members;
    };
} Notice;

typedef struct {
    float *data;
    Index count;
} Memory;

typedef struct {
    _Atomic uint64_t notice;
    Work *work;
    void *context;
    uint64_t mode; /* the owner's, of floating point */
    atomic_int unfinished;
    atomic_uint open[MOST_PARTS]; /* the round, until the part is claimed */
    _Atomic uint64_t sleepers;    /* a bit for each member */
    atomic_int members, named, is_closed;
    Bed bed;
    Memory scratch, sums; /* as much as its loops have needed so far */
    Index scratch_step;
    Pace pace;
} Team;

static void try_part(Team *team, uint32_t round, int part, int member) {
    if (team->open[part] != round || !atomic_compare_exchange_strong(&team->open[part], &round, 0)) return;
    if (float_mode() != team->mode) set_float_mode(team->mode);
    team->work(team->context, part, member);
    team->unfinished--;
}

static void do_parts(Team *team, Notice n, int member) {
    const int first = member * n.parts / n.members, stop = (member + 1) * n.parts / n.members;
    for (int part = first; part < stop; part++) try_part(team, n.round, part, member);
    for (int back = 1; back <= n.parts - (stop - first) && team->unfinished; back++)
        try_part(team, n.round, (first - back + n.parts) % n.parts, member);
}

static void free_memory(Team *team) {
    release(team->scratch.data), release(team->sums.data);
    team->scratch = team->sums = (Memory){0}, team->scratch_step = 0;
}

static void leave(Team *team) {
    if (--team->members == 0) free_memory(team), release(team);
}

static void sleep_past(Team *team, Notice seen, int member) {
    lock(&team->bed);
    team->sleepers |= (uint64_t)1 << member;
    if (!team->is_closed && team->notice == seen.bits) sleep_in(&team->bed);
    team->sleepers &= ~((uint64_t)1 << member);
    unlock(&team->bed);
}

static void help(void *argument) {
    Team *team = argument;
    const int member = ++team->named;
    Notice seen = {.members = MOST_MEMBERS};
    for (int idle = 0; !team->is_closed;) {
        for (int look = 0; look < 32 && team->notice == seen.bits; look++) relax();
        if (team->notice != seen.bits) {
            seen.bits = team->notice, idle = 0;
            if (member < seen.members) do_parts(team, seen, member);
        } else if (member < seen.members && ++idle < PATIENCE) give_way();
        else sleep_past(team, seen, member);
    }
    leave(team);
}

static void wake_all(Team *team) {
    lock(&team->bed);
    wake_sleepers(&team->bed);
    unlock(&team->bed);
}

/* Runs when the owning thread ends. */
static void close_team(void *argument) {
    Team *team = argument;
    team->is_closed = 1;
    wake_all(team);
    leave(team);
}

/* The calling thread's, with as many of the helpers as the system grants, or NULL. */
static Team *team_of(int size) {
    Team *team = own_pointer();
    if (!team && (team = allocate(_Alignof(Team), sizeof *team))) {
        *team = (Team){.members = 1, .bed = MADE_BED};
        set_own_pointer(team);
    }
    while (team && team->members < size && start_thread(team)) team->members++;
    return team;
}

/* Helpers beyond `members` go to sleep. */
static Notice announce(Team *team, int parts, int members) {
    Notice n = {team->notice};
    n.round += n.round == UINT32_MAX ? 2 : 1, n.parts = parts, n.members = members;
    team->unfinished = parts;
    for (int part = 0; part < parts; part++) atomic_store_explicit(&team->open[part], n.round, memory_order_release);
    team->notice = n.bits;
    return n;
}

static void share_work(Team *team, int members, Work *work, void *context, int parts) {
    if (members == 1 || parts == 1) {
        for (int part = 0; part < parts; part++) work(context, part, 0);
        return;
    }
    team->work = work, team->context = context, team->mode = float_mode();
    const Notice n = announce(team, parts, members);
    if (team->sleepers << (MOST_MEMBERS - members)) wake_all(team);
    do_parts(team, n, 0);
    for (int round = 1; team->unfinished; round++)
        if (round % 256) relax();
        else give_way();
}
