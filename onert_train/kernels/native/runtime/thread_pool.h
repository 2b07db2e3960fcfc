/* A work-stealing thread pool. Each thread that calls kernels owns a pool, and is its thread 0.
 * A chunk is one part of a kernel call's work, and a batch is all the chunks of one call.
 *
 * Each thread starts on its own run of the chunks, so that it meets the same memory in call after call,
 * and then steals chunks that others have not begun. The owner thus never waits for a thread that the
 * system has not scheduled. OpenMP's barrier does, which made small models many times slower on a busy
 * machine. For the same reason the pool still works in the child of a fork, which has no workers. */

#include <stdatomic.h>

enum { MAX_CHUNKS = 4 * MAX_THREADS };
enum { MAX_IDLE_SPINS = 500 }; /* times that an idle worker looks for work before it sleeps */

typedef void ChunkFunction(void *context, int chunk, int thread);

/* The announcement of one kernel call, packed so that it is published with one atomic store. `round` is
 * a serial number, and never 0. */
typedef union {
    uint64_t bits;
    struct {
        uint32_t round;
        uint16_t num_chunks, threads;
    };
} Batch;

/* A growable array of floats. */
typedef struct {
    float *data;
    Index count;
} Buffer;

typedef struct {
    _Atomic uint64_t batch;
    ChunkFunction *work;
    void *context;
    uint64_t float_mode;               /* the owner's floating-point control register */
    atomic_int unfinished;             /* chunks */
    atomic_uint unclaimed[MAX_CHUNKS]; /* per chunk: the round, or 0 once it is claimed */
    _Atomic uint64_t sleepers;         /* one bit per sleeping thread */
    atomic_int threads;                /* including the owner; also the pool's reference count */
    atomic_int last_thread_id, is_closed;
    Monitor monitor;
    Buffer scratch, sums; /* as large as any call has needed so far */
    Index scratch_stride;
    LoadBalancer balancer;
} ThreadPool;

/* Claims and runs a chunk, unless another thread has claimed it. */
static void try_run_chunk(ThreadPool *pool, uint32_t round, int chunk, int thread) {
    if (pool->unclaimed[chunk] != round ||
        !atomic_compare_exchange_strong(&pool->unclaimed[chunk], &round, 0)) {
        return;
    }
    if (float_mode() != pool->float_mode) set_float_mode(pool->float_mode);
    pool->work(pool->context, chunk, thread);
    pool->unfinished--;
}

/* Runs this thread's own chunks, and then steals backwards from the others. */
static void run_chunks(ThreadPool *pool, Batch batch, int thread) {
    const int first = thread * batch.num_chunks / batch.threads;
    const int stop = (thread + 1) * batch.num_chunks / batch.threads;
    for (int chunk = first; chunk < stop; chunk++) {
        try_run_chunk(pool, batch.round, chunk, thread);
    }
    for (int back = 1; back <= batch.num_chunks - (stop - first) && pool->unfinished; back++) {
        try_run_chunk(pool, batch.round, (first - back + batch.num_chunks) % batch.num_chunks, thread);
    }
}

static void free_buffers(ThreadPool *pool) {
    aligned_free(pool->scratch.data);
    aligned_free(pool->sums.data);
    pool->scratch = pool->sums = (Buffer){0};
    pool->scratch_stride = 0;
}

/* Drops the calling thread's reference. The last thread to leave frees the pool. */
static void leave_pool(ThreadPool *pool) {
    if (--pool->threads == 0) {
        free_buffers(pool);
        aligned_free(pool);
    }
}

/* Sleeps until woken, unless the pool has closed or there is a batch newer than `seen`. */
static void wait_for_batch(ThreadPool *pool, Batch seen, int thread) {
    monitor_lock(&pool->monitor);
    pool->sleepers |= (uint64_t)1 << thread;
    if (!pool->is_closed && pool->batch == seen.bits) monitor_wait(&pool->monitor);
    pool->sleepers &= ~((uint64_t)1 << thread);
    monitor_unlock(&pool->monitor);
}

/* The main loop of a worker: it spins for new batches, then yields, and finally sleeps. */
static void worker_main(void *argument) {
    ThreadPool *pool = argument;
    const int thread = ++pool->last_thread_id;
    Batch seen = {.threads = MAX_THREADS};
    for (int idle = 0; !pool->is_closed;) {
        for (int spin = 0; spin < 32 && pool->batch == seen.bits; spin++) spin_pause();
        if (pool->batch != seen.bits) {
            seen.bits = pool->batch;
            idle = 0;
            if (thread < seen.threads) run_chunks(pool, seen, thread);
        } else if (thread < seen.threads && ++idle < MAX_IDLE_SPINS) {
            yield_thread();
        } else {
            wait_for_batch(pool, seen, thread);
        }
    }
    leave_pool(pool);
}

static void wake_all(ThreadPool *pool) {
    monitor_lock(&pool->monitor);
    monitor_notify_all(&pool->monitor);
    monitor_unlock(&pool->monitor);
}

/* Tells the workers to exit. It runs when the owning thread ends. */
static void close_pool(void *argument) {
    ThreadPool *pool = argument;
    pool->is_closed = 1;
    wake_all(pool);
    leave_pool(pool);
}

/* Returns the calling thread's pool, grown to `size` threads or as many as the system grants. Returns
 * NULL if memory ran out. */
static ThreadPool *get_pool(int size) {
    ThreadPool *pool = get_thread_pointer();
    if (!pool && (pool = aligned_allocate(_Alignof(ThreadPool), sizeof *pool))) {
        *pool = (ThreadPool){.threads = 1, .monitor = MONITOR_INIT};
        set_thread_pointer(pool);
    }
    while (pool && pool->threads < size && start_thread(pool)) pool->threads++;
    return pool;
}

/* Makes `num_chunks` chunks available to the first `threads` threads. The other workers go to sleep. */
static Batch publish_batch(ThreadPool *pool, int num_chunks, int threads) {
    Batch batch = {pool->batch};
    batch.round += batch.round == UINT32_MAX ? 2 : 1;
    batch.num_chunks = num_chunks;
    batch.threads = threads;
    pool->unfinished = num_chunks;
    for (int chunk = 0; chunk < num_chunks; chunk++) {
        atomic_store_explicit(&pool->unclaimed[chunk], batch.round, memory_order_release);
    }
    pool->batch = batch.bits;
    return batch;
}

/* Calls `work` once for each chunk, on up to `threads` threads, and returns when all are done. */
static void parallel_for(ThreadPool *pool, int threads, ChunkFunction *work, void *context,
                         int num_chunks) {
    if (threads == 1 || num_chunks == 1) {
        for (int chunk = 0; chunk < num_chunks; chunk++) work(context, chunk, 0);
        return;
    }
    pool->work = work;
    pool->context = context;
    pool->float_mode = float_mode();
    const Batch batch = publish_batch(pool, num_chunks, threads);
    if (pool->sleepers << (MAX_THREADS - threads)) wake_all(pool);
    run_chunks(pool, batch, 0);
    for (int spin = 1; pool->unfinished; spin++) {
        if (spin % 256) {
            spin_pause();
        } else {
            yield_thread();
        }
    }
}
