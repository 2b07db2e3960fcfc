/* Helper threads that share the parts of one loop with the thread that owns them.
 *
 * The owner does every part that no helper has claimed, so it never waits for a thread that the
 * system has not scheduled. OpenMP's barrier does, and on a busy machine that made small models
 * many times slower. For the same reason a child of fork, which has no helpers, still works. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { PATIENCE = 1000 }; /* rounds that an idle helper looks for work before it sleeps */

typedef void Work(void *context, int part);

typedef struct {
    Work *work;
    void *context;
    atomic_int unclaimed, unfinished, sleepers, members, is_closed;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Team;

static pthread_key_t own_team;

static int do_one_part(Team *team) {
    int part = team->unclaimed;
    if (part <= 0 || !atomic_compare_exchange_strong(&team->unclaimed, &part, part - 1)) return 0;
    team->work(team->context, part);
    team->unfinished--;
    return 1;
}

static void leave(Team *team) {
    if (--team->members == 0) free(team);
}

static void *help(void *argument) {
    Team *team = argument;
    for (int idle = 0; !team->is_closed;) {
        int worked = 0;
        for (int look = 0; look < 256 && !worked; look++) worked = do_one_part(team);
        if (worked) idle = 0;
        else if (++idle < PATIENCE) sched_yield();
        else {
            pthread_mutex_lock(&team->lock);
            team->sleepers++;
            if (!team->is_closed) pthread_cond_wait(&team->wake, &team->lock);
            team->sleepers--;
            pthread_mutex_unlock(&team->lock);
            idle = 0;
        }
    }
    leave(team);
    return NULL;
}

/* Runs when the owning thread ends. */
static void close_team(void *argument) {
    Team *team = argument;
    pthread_mutex_lock(&team->lock);
    team->is_closed = 1;
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->lock);
    leave(team);
}

static void forget_team(void) { pthread_setspecific(own_team, NULL); }

static void prepare_teams(void) {
    pthread_key_create(&own_team, close_team);
    pthread_atfork(NULL, NULL, forget_team);
}

/* With as many of the helpers as the system grants, or NULL. */
static Team *team_of(int size) {
    Team *team = pthread_getspecific(own_team);
    if (!team && (team = malloc(sizeof *team))) {
        *team = (Team){.members = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
        pthread_setspecific(own_team, team);
    }
    for (pthread_t helper; team && team->members < size; team->members++)
        if (pthread_create(&helper, NULL, help, team) || pthread_detach(helper)) break;
    return team;
}

static void share_work(Work *work, void *context, int parts) {
    Team *team = parts > 1 ? team_of(parts) : NULL;
    if (!team) {
        for (int part = 0; part < parts; part++) work(context, part);
        return;
    }
    team->work = work, team->context = context;
    team->unfinished = parts - 1;
    team->unclaimed = parts - 1;
    if (team->sleepers) pthread_cond_broadcast(&team->wake); /* one that misses it is not needed */
    work(context, 0);
    for (int round = 1; team->unfinished; round++)
        if (!do_one_part(team) && round % 4096 == 0) sched_yield();
}
