/* What a team needs of the operating system: threads, a place to sleep, a clock and aligned memory.
 *
 * Each thread has one pointer of its own, which `at_exit` gets when that thread ends. */
typedef void Routine(void *);
static Routine *thread_body;

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#define NOGDI
#include <malloc.h>
#include <process.h>
#include <windows.h>
#undef OPTIONAL

typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
} Bed;
#define MADE_BED {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}

static void lock(Bed *bed) { AcquireSRWLockExclusive(&bed->lock); }
static void unlock(Bed *bed) { ReleaseSRWLockExclusive(&bed->lock); }
static void sleep_in(Bed *bed) { SleepConditionVariableSRW(&bed->wake, &bed->lock, INFINITE, 0); }
static void wake_sleepers(Bed *bed) { WakeAllConditionVariable(&bed->wake); }
static void give_way(void) { SwitchToThread(); }
static int start_thread(void *argument) { return _beginthread(thread_body, 0, argument) != (uintptr_t)-1; }

static void *allocate(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
static void release(void *memory) { _aligned_free(memory); }

static double now(void) {
    LARGE_INTEGER count, rate;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&rate);
    return (double)count.QuadPart / rate.QuadPart;
}

static DWORD slot;
static Routine *at_thread_exit;

/* When the process ends, the other threads are gone already, perhaps with a lock in their hands. */
static void WINAPI on_thread_exit(void *own) {
    BOOLEAN(WINAPI * is_ending)(void) = (void *)GetProcAddress(GetModuleHandleA("ntdll"), "RtlDllShutdownInProgress");
    if (own && !(is_ending && is_ending())) at_thread_exit(own);
}

static void prepare_threads(Routine *body, Routine *at_exit, void (*after_fork)(void)) {
    thread_body = body, at_thread_exit = at_exit, slot = FlsAlloc(on_thread_exit);
}
static void *own_pointer(void) { return FlsGetValue(slot); }
static void set_own_pointer(void *own) { FlsSetValue(slot, own); }

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Bed;
#define MADE_BED {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static void lock(Bed *bed) { pthread_mutex_lock(&bed->lock); }
static void unlock(Bed *bed) { pthread_mutex_unlock(&bed->lock); }
static void sleep_in(Bed *bed) { pthread_cond_wait(&bed->wake, &bed->lock); }
static void wake_sleepers(Bed *bed) { pthread_cond_broadcast(&bed->wake); }
static void give_way(void) { sched_yield(); }

static void *run_body(void *argument) { return thread_body(argument), NULL; }

static int start_thread(void *argument) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, run_body, argument) && !pthread_detach(thread);
}

/* macOS has `aligned_alloc` only from 10.15 on. */
static void *allocate(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size) ? NULL : memory;
}
static void release(void *memory) { free(memory); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static pthread_key_t slot;

static void prepare_threads(Routine *body, Routine *at_exit, void (*after_fork)(void)) {
    thread_body = body;
    pthread_key_create(&slot, at_exit);
    pthread_atfork(NULL, NULL, after_fork);
}
static void *own_pointer(void) { return pthread_getspecific(slot); }
static void set_own_pointer(void *own) { pthread_setspecific(slot, own); }
#endif
