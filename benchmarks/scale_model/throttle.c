/* The run-time part of the preloaded library. throttle.py appends a wrapper for each routine. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <time.h>

/* Shorter delays accumulate. Oversleeping is credited to later calls, up to MAX_CREDIT. */
static const double MIN_SLEEP = 1e-3, MAX_CREDIT = 0.02;
static const int MAX_EMPTY_POLLS = 8;

static double flop_rate = INFINITY, byte_rate = INFINITY, shrink = 1;
static int is_mpi_rank;
static __thread int is_inside_routine;
static __thread double debt_seconds;

void set_rates(double flops_per_second, double bytes_per_second, double shrink_factor) {
    flop_rate = flops_per_second, byte_rate = bytes_per_second, shrink = shrink_factor;
}

/* An MPI rank receives the arguments of `set_rates` in its environment. */
__attribute__((constructor)) static void read_rank_rates(void) {
    char *text = getenv("RANK_RATES");
    if (!text) return;
    double flops = strtod(text, &text), bytes = strtod(text, &text);
    set_rates(flops, bytes, strtod(text, &text));
    is_mpi_rank = 1;
}

static double read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Makes a call that began at `start` last for `seconds`. */
static void extend_call(double start, double seconds) {
    double deadline = start + seconds + debt_seconds;
    debt_seconds = deadline - read_clock();
    if (debt_seconds >= MIN_SLEEP) {
        struct timespec until = {deadline, 1e9 * fmod(deadline, 1)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) continue;
        debt_seconds = deadline - read_clock();
    }
    debt_seconds = fmax(debt_seconds, -MAX_CREDIT);
}

/* RTLD_NEXT would miss BLAS, which Python loads with RTLD_LOCAL. */
static void *find_routine(const char *symbol, void *wrapper) {
    for (struct link_map *entry = _r_debug.r_map; entry; entry = entry->l_next) {
        void *handle = dlopen(entry->l_name, RTLD_LAZY | RTLD_NOLOAD);
        void *routine = handle ? dlsym(handle, symbol) : NULL;
        if (routine && routine != wrapper) return routine;
    }
    abort();
}

static double count_getrf_flops(double m, double n) {
    return fmin(m, n) * fmin(m, n) * (fmax(m, n) - fmin(m, n) / 3);
}

/* MPICH polls without blocking. An idle rank sleeps here, and leaves the cores to the others. */
int epoll_wait(int descriptor, struct epoll_event *events, int capacity, int milliseconds) {
    static long empty_polls;
    if (!is_mpi_rank) return epoll_pwait(descriptor, events, capacity, milliseconds, NULL);
    if (milliseconds == 0 && empty_polls > MAX_EMPTY_POLLS) milliseconds = 1;
    int count = epoll_pwait(descriptor, events, capacity, milliseconds, NULL);
    empty_polls = count ? 0 : empty_polls + 1;
    return count;
}
