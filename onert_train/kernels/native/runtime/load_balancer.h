/* Load balancing for cores of unequal speed: big.LITTLE on phones and boards, noisy neighbours in the
 * cloud. A kernel call with one chunk per thread is split in proportion to each thread's recent speed. */

enum { MAX_THREADS = 64 };
enum { MIN_BALANCED_WORK = 200000 }; /* a shorter call is too noisy to time */

/* The current split between `count` threads: thread i does the work from `boundaries[i]` to
 * `boundaries[i + 1]`. */
typedef struct {
    int count, boundaries[MAX_THREADS + 1];
    struct {
        _Alignas(64) double seconds; /* for its chunk in the last call, or 0 if another thread took it */
        double fraction;             /* of the work that it should get: a moving average */
    } threads[MAX_THREADS];
} LoadBalancer;

/* Sets the boundaries for `count` threads. Differences below 6% are ignored: they are noise, and equal
 * chunks fit the tiles best. */
static void split_by_speed(LoadBalancer *balancer, int count) {
    int is_even = 1;
    for (int i = 0; i < count; i++) {
        if (balancer->count != count) balancer->threads[i].fraction = 1.0 / count;
        is_even &= fabs(balancer->threads[i].fraction * count - 1) < 0.06;
    }
    balancer->count = count;
    double sum = 0;
    for (int i = 0; i < count; i++) {
        balancer->boundaries[i] = sum * TOTAL_WORK;
        sum += is_even ? 1.0 / count : balancer->threads[i].fraction;
    }
    balancer->boundaries[count] = TOTAL_WORK;
}

/* Moves each thread's fraction a quarter of the way towards its measured speed in the last call. */
static void update_speeds(LoadBalancer *balancer) {
    double speeds[MAX_THREADS];
    double total = 0;
    for (int i = 0; i < balancer->count; i++) {
        if (balancer->threads[i].seconds <= 0) return;
        speeds[i] = (balancer->boundaries[i + 1] - balancer->boundaries[i]) / balancer->threads[i].seconds;
        total += speeds[i];
    }
    /* Every thread keeps at least a quarter of an equal fraction, so that it can show when it is fast
     * again. */
    for (int i = 0; i < balancer->count; i++) {
        speeds[i] = fmax(speeds[i] / total, 0.25 / balancer->count);
    }
    total = 0;
    for (int i = 0; i < balancer->count; i++) total += speeds[i];
    for (int i = 0; i < balancer->count; i++) {
        balancer->threads[i].fraction += (speeds[i] / total - balancer->threads[i].fraction) / 4;
    }
}
