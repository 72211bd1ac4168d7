// Runs CUDA C++ on the host. Each thread of a kernel that has barriers is a coroutine.
// The C++ library is included only where it is needed, since it triples the time to compile.
#include <cmath>
#include <cstring>
#include <utility>

using std::size_t;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dim3 {
    unsigned x, y, z;
};
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class Target, class Source> Target copy_bits(Source value) {
    Target result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}
inline int __double2loint(double value) { return copy_bits<int>(value); }
inline unsigned __float_as_uint(float value) { return copy_bits<unsigned>(value); }
inline long long __double_as_longlong(double value) { return copy_bits<long long>(value); }
inline double __longlong_as_double(long long value) { return copy_bits<double>(value); }
inline void atomicMin(int *target, int value) { *target = value < *target ? value : *target; }

#if IS_CONCURRENT
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <vector>

inline void __trap() { std::abort(); }

struct Barrier {
    unsigned arrivals = 0, generation = 0;
};
struct Warp {
    Barrier barrier;
    unsigned long long values[2][32];
};
struct Block {
    Barrier barrier;
    Warp warps[32];
    // Filled with NaN, as shared memory is not initialized.
    std::vector<char> shared = std::vector<char>(48 * 1024, -1);
};
struct Thread {
    jmp_buf registers;
    bool is_finished = false;
};
static std::vector<Block> blocks;
static Thread *current_thread;
static jmp_buf scheduler;
static std::function<void()> thread_body;

inline void yield() {
    if (!_setjmp(current_thread->registers)) _longjmp(scheduler, 1);
}
inline void wait_for(Barrier &barrier, unsigned thread_count) {
    unsigned generation = barrier.generation;
    if (++barrier.arrivals == thread_count) barrier = {0, generation + 1};
    do yield();
    while (barrier.generation == generation);
}
inline void __syncthreads() { wait_for(blocks[blockIdx.x].barrier, blockDim.x); }
template <class Shared> Shared &get_shared() {
    static_assert(sizeof(Shared) <= 48 * 1024, "too much static shared memory");
    return *(Shared *)blocks[blockIdx.x].shared.data();
}

// The values of all 32 lanes.
inline unsigned long long *exchange(unsigned long long value) {
    Warp &warp = blocks[blockIdx.x].warps[threadIdx.x / 32];
    unsigned long long *values = warp.values[warp.barrier.generation % 2];
    values[threadIdx.x % 32] = value;
    wait_for(warp.barrier, 32);
    return values;
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
    auto values = exchange(value);
    return *std::max_element(values, values + 32);
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned value) { return ~__reduce_max_sync(mask, ~value); }
inline bool __all_sync(unsigned mask, bool value) { return __reduce_min_sync(mask, value); }
inline double __shfl_sync(unsigned, double value, int lane) {
    return copy_bits<double>(exchange(copy_bits<unsigned long long>(value))[lane]);
}

// Runs all threads of a one-dimensional grid in turn, each up to its next barrier.
inline void run_concurrently() {
    const size_t count = gridDim.x * blockDim.x, stack_bytes = 32768;
    std::vector<Thread> threads(count);
    char *stacks = (char *)std::malloc(count * stack_bytes);
    blocks.assign(gridDim.x, Block());
    for (volatile size_t turn = 0, finished = 0; finished < count; turn++) {
        size_t index = turn % count;
        current_thread = &threads[index];
        if (current_thread->is_finished) continue;
        blockIdx = {unsigned(index / blockDim.x)}, threadIdx = {unsigned(index % blockDim.x)};
        if (_setjmp(scheduler)) {
            finished += current_thread->is_finished;
        } else if (turn >= count) {
            _longjmp(current_thread->registers, 1);
        } else {
            static ucontext_t context;
            getcontext(&context);
            context.uc_stack.ss_sp = stacks + index * stack_bytes;
            context.uc_stack.ss_size = stack_bytes;
            makecontext(&context, [] { thread_body(), current_thread->is_finished = true, yield(); }, 0);
            setcontext(&context);
        }
    }
    std::free(stacks);
}
#endif

template <class... Parameters, size_t... Indices>
void call_kernel(void (*kernel)(Parameters...), void **values, std::index_sequence<Indices...>) {
    kernel(*(Parameters *)values[Indices]...);
}

// Returns 0, or 1 if the arguments do not have the sizes of the kernel's parameters.
template <class... Parameters>
int run_grid(void (*kernel)(Parameters...), Dim3 *shape, void **values, long *sizes, long count) {
    const long expected[] = {sizeof(Parameters)...};
    if (count != sizeof...(Parameters) || std::memcmp(expected, sizes, sizeof expected)) return 1;
    gridDim = shape[0], blockDim = shape[1];
    auto run_thread = [&] { call_kernel(kernel, values, std::index_sequence_for<Parameters...>()); };
#if IS_CONCURRENT
    thread_body = run_thread;
    run_concurrently();
#else
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
            for (threadIdx.y = 0; threadIdx.y < blockDim.y; threadIdx.y++)
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                    run_thread();
#endif
    return 0;
}
