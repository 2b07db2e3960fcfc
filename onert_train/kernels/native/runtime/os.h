/* All that the thread pool needs of the operating system, for Windows and for POSIX: threads, a mutex
 * with a condition variable (Monitor), a clock in seconds, aligned memory, and one thread-local pointer.
 *
 * Call `init_threading` once. Each thread from `start_thread` then runs `body`; `at_exit` receives a
 * thread's pointer when that thread ends; and `after_fork` runs in the child of a fork. */

typedef void ThreadFunction(void *);
static ThreadFunction *thread_body;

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
} Monitor;
#define MONITOR_INIT \
    { SRWLOCK_INIT, CONDITION_VARIABLE_INIT }

static void monitor_lock(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static void monitor_unlock(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static void monitor_wait(Monitor *monitor) {
    SleepConditionVariableSRW(&monitor->wake, &monitor->lock, INFINITE, 0);
}

static void monitor_notify_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->wake); }
static void yield_thread(void) { SwitchToThread(); }
static int start_thread(void *argument) { return _beginthread(thread_body, 0, argument) != (uintptr_t)-1; }

static void *aligned_allocate(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
static void aligned_free(void *memory) { _aligned_free(memory); }

static double monotonic_seconds(void) {
    LARGE_INTEGER count, rate;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&rate);
    return (double)count.QuadPart / rate.QuadPart;
}

static DWORD thread_key;
static ThreadFunction *at_thread_exit;

/* Calls `at_exit`, except when the whole process is ending: the other threads are then gone, and may
 * have died holding a lock. */
static void WINAPI on_thread_exit(void *value) {
    BOOLEAN(WINAPI * is_ending)
    (void) = (void *)GetProcAddress(GetModuleHandleA("ntdll"), "RtlDllShutdownInProgress");
    if (value && !(is_ending && is_ending())) at_thread_exit(value);
}

static void init_threading(ThreadFunction *body, ThreadFunction *at_exit, void (*after_fork)(void)) {
    thread_body = body;
    at_thread_exit = at_exit;
    thread_key = FlsAlloc(on_thread_exit);
}

static void *get_thread_pointer(void) { return FlsGetValue(thread_key); }
static void set_thread_pointer(void *value) { FlsSetValue(thread_key, value); }

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Monitor;
#define MONITOR_INIT \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER }

static void monitor_lock(Monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
static void monitor_unlock(Monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
static void monitor_wait(Monitor *monitor) { pthread_cond_wait(&monitor->wake, &monitor->lock); }
static void monitor_notify_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->wake); }
static void yield_thread(void) { sched_yield(); }

static void *run_body(void *argument) {
    thread_body(argument);
    return NULL;
}

static int start_thread(void *argument) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, run_body, argument) && !pthread_detach(thread);
}

/* macOS has `aligned_alloc` only from 10.15 on. */
static void *aligned_allocate(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size) ? NULL : memory;
}

static void aligned_free(void *memory) { free(memory); }

static double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static pthread_key_t thread_key;

static void init_threading(ThreadFunction *body, ThreadFunction *at_exit, void (*after_fork)(void)) {
    thread_body = body;
    pthread_key_create(&thread_key, at_exit);
    pthread_atfork(NULL, NULL, after_fork);
}

static void *get_thread_pointer(void) { return pthread_getspecific(thread_key); }
static void set_thread_pointer(void *value) { pthread_setspecific(thread_key, value); }
#endif
