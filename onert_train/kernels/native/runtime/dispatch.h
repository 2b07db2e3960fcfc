/* Runs a kernel: chooses the instruction set, splits the call into chunks for the calling thread's pool,
 * provides scratch memory, and adds up the chunks' partial sums in a fixed order. */

#include "cpu.h"
#include "os.h"
#include "load_balancer.h"
#include "thread_pool.h"

static const KernelTable *supported[3]; /* the best first */
static int num_supported;
static int preferred; /* index of the set in use; only tests change it */
int has_vnni;

/* Fills `supported` with the kernel tables that this processor can run. */
static void find_instruction_sets(void) {
#ifdef __x86_64__
    const CpuFeatures cpu = detect_cpu_features();
#ifdef EMULATE_AVX512
    supported[num_supported++] = &avx512_kernels;
#else
    if (cpu.avx512) supported[num_supported++] = &avx512_kernels;
#endif
    if (cpu.avx2) supported[num_supported++] = &avx2_kernels;
    has_vnni = cpu.vnni;
#endif
    supported[num_supported++] = &baseline_kernels;
}

static const KernelTable *best_kernels(void) { return supported[preferred]; }

/* Returns the kernels for rows of `channels` floats. A partial vector is slower than a whole one, so
 * vectors of half the width are preferred if they divide the row. */
static const KernelTable *kernels_for_channels(Index channels) {
    for (int i = preferred; i < num_supported; i++) {
        if (channels % supported[i]->lanes == 0 && supported[i]->lanes * 2 >= best_kernels()->lanes) {
            return supported[i];
        }
    }
    return best_kernels();
}

/* The threads that the calling thread was given, and those that it has borrowed since. */
static _Thread_local int num_threads = 1, borrowed_threads;
static atomic_int spare_threads; /* lent, and not yet borrowed */

/* Forgets the pool in the child of a fork, where its workers do not exist. */
static void reset_after_fork(void) {
    set_thread_pointer(NULL);
    spare_threads = 0;
}

/* An array that all chunks of a call add to, such as a bias gradient. */
typedef struct {
    float *data; /* or NULL */
    Index count;
} Reduction;

/* The facts about a kernel call that decide how it is split. */
typedef struct {
    double work;   /* roughly the elements touched; small calls are not worth waking threads for */
    Index scratch; /* floats for each thread */
    int one_chunk_per_thread; /* set if every further chunk would repeat some work */
    Reduction reductions[2];  /* these become each chunk's `sums` */
} LaunchPlan;

/* Returns the number of chunks for a call. The split of a reduction decides its last bits, so it depends
 * on the configured `num_threads` and never on borrowed threads. */
static int count_chunks(const LaunchPlan *plan, int available) {
    const int has_reduction = plan->reductions[0].data || plan->reductions[1].data;
    const int threads = has_reduction ? num_threads : available;
    const int wanted = fmin(MAX_CHUNKS, 1 + plan->work / 16384);
    int per_thread = has_reduction ? 2 : 4;
    if (plan->one_chunk_per_thread || (threads == 1 && !has_reduction)) per_thread = 1;
    return wanted < threads ? wanted
                            : threads * min_index(per_thread, max_index(1, wanted / (8 * threads)));
}

/* One kernel call in progress, shared by its threads. */
typedef struct {
    Kernel *kernel;
    const void *params;
    const Reduction *reductions;
    int num_chunks;
    LoadBalancer *balancer; /* NULL if the chunks are equal */
    float *scratch, *sums;  /* scratch per thread; partial sums per chunk after the first */
    Index scratch_stride, second_sums_offset, sums_stride;
} Launch;

/* Returns the array that chunk `index` adds a reduction to. The first chunk adds directly to the result. */
static float *partial_sums(const Launch *launch, int index, int reduction) {
    if (!index || !launch->reductions[reduction].data) {
        return launch->reductions[reduction].data;
    }
    return launch->sums + (index - 1) * launch->sums_stride + reduction * launch->second_sums_offset;
}

/* Runs the kernel on chunk `index`, and times it if the call is load-balanced. */
static void run_kernel_chunk(void *context, int index, int thread) {
    const Launch *launch = context;
    if (index && launch->sums_stride) {
        memset(launch->sums + (index - 1) * launch->sums_stride, 0, launch->sums_stride * sizeof(float));
    }
    Chunk chunk = {launch->num_chunks,
                   index * TOTAL_WORK / launch->num_chunks,
                   (index + 1) * TOTAL_WORK / launch->num_chunks,
                   {partial_sums(launch, index, 0), partial_sums(launch, index, 1)},
                   launch->scratch + thread * launch->scratch_stride};
    if (!launch->balancer) return launch->kernel(launch->params, chunk);
    chunk.start = launch->balancer->boundaries[index];
    chunk.stop = launch->balancer->boundaries[index + 1];
    const double started = monotonic_seconds();
    launch->kernel(launch->params, chunk);
    launch->balancer->threads[index].seconds = thread == index ? monotonic_seconds() - started : 0;
}

/* Returns the floats that one chunk's copy of a reduction takes, in whole cache lines. */
static Index padded_size(Reduction reduction) { return reduction.data ? round_up(reduction.count, 16) : 0; }

/* Returns the buffer's data with room for `count` floats, or NULL. Growing discards the contents. */
static float *reserve(Buffer *buffer, Index count) {
    if (buffer->data && buffer->count >= count) return buffer->data;
    aligned_free(buffer->data);
    buffer->count = round_up(count + 1, 1024);
    return buffer->data = aligned_allocate(4096, buffer->count * sizeof(float));
}

/* Runs a kernel on the calling thread's pool, without the GIL. Returns 0 if memory ran out. */
static int run_kernel(Kernel *kernel, const void *params, const LaunchPlan *plan) {
    if (spare_threads > 0) borrowed_threads += atomic_exchange(&spare_threads, 0);
    const int available = min_index(num_threads + borrowed_threads, MAX_THREADS);
    const int num_chunks = count_chunks(plan, available);
    ThreadPool *pool = get_pool(num_chunks > 1 ? available : 1);
    if (!pool) return 0;
    const int threads = num_chunks > 1 ? min_index(available, pool->threads) : 1;
    Launch launch = {kernel, params, plan->reductions, num_chunks,
                     .second_sums_offset = padded_size(plan->reductions[0])};
    launch.sums_stride = launch.second_sums_offset + padded_size(plan->reductions[1]);
    /* A thread's scratch starts at the same address in call after call, and so stays in its cache. */
    launch.scratch_stride = pool->scratch_stride =
        max_index(pool->scratch_stride, round_up(plan->scratch, 1024));
    launch.scratch = reserve(&pool->scratch, threads * launch.scratch_stride);
    launch.sums = reserve(&pool->sums, (num_chunks - 1) * launch.sums_stride);
    if (!launch.scratch || !launch.sums) {
        free_buffers(pool);
        return 0;
    }
    if (num_chunks == threads && num_chunks > 1 && !launch.sums_stride && plan->work > MIN_BALANCED_WORK) {
        launch.balancer = &pool->balancer;
        split_by_speed(launch.balancer, num_chunks);
    }
    parallel_for(pool, threads, run_kernel_chunk, &launch, num_chunks);
    if (launch.balancer) update_speeds(launch.balancer);
    for (int reduction = 0; reduction < 2; reduction++) {
        if (plan->reductions[reduction].data) {
            for (int index = 1; index < num_chunks; index++) {
                const float *sums = partial_sums(&launch, index, reduction);
                for (Index i = 0; i < plan->reductions[reduction].count; i++) {
                    plan->reductions[reduction].data[i] += sums[i];
                }
            }
        }
    }
    return 1;
}
