// LU with partial pivoting of a tall strip of a row-major matrix, in one cooperative launch.
// Macros: REAL; WIDTH, the most columns of a strip; THREADS, the size of a block.
//
// Each thread keeps one row in registers, and tracks the position to which swaps have moved it.
// For each column, every block publishes its best row, and then reads the best of all blocks.
// The time is that of those two round trips through the L2 cache.

#define WARPS (THREADS / 32)
#define ALL_LANES 0xffffffffu
#define NO_POSITION 0xffffffu
// Rows pass through shared memory this many columns at a time, so that accesses are coalesced.
#define CHUNK (4096 / THREADS)
// A correct launch never waits this long. Trapping leaves the GPU usable.
#define MAX_POLLS (1 << 26)

typedef unsigned long long Word;

// Each half carries the tag, so a reader needs no fence to know that a message is complete.
struct __align__(16) Message {
    Word low, high;
};

// Ordered by magnitude, and then by the lowest position. `order` is position << 8 | block.
struct Candidate {
    unsigned high, low, order;
};

struct Shared {
    Candidate candidates[2][WARPS];
    __align__(16) REAL own_row[WIDTH];
    __align__(16) REAL pivot_row[WIDTH];
    int pivots[WIDTH], sources[2 * WIDTH], positions[THREADS];
    REAL moved[2 * WIDTH][WARPS + 1];
    union {
        REAL multipliers[WIDTH][WIDTH + 1];
        REAL chunk[THREADS][CHUNK + 1];
    };
};

__device__ inline void send(Message *message, Word payload, unsigned position, unsigned tag)
{
    volatile Message *target = message;
    target->low = payload << 32 | tag;
    target->high = (payload >> 32) << 32 | position << 8 | tag;
}

// Called by whole warps. Lanes without `is_reader` get zeros.
__device__ inline Word receive(const Message *message, bool is_reader, unsigned tag, unsigned &position)
{
    const volatile Message *source = message;
    Word low = tag, high = tag;
    for (int polls = 0;; polls++) {
        if (is_reader) low = source->low, high = source->high;
        if (__all_sync(ALL_LANES, (low & 255) == tag && (high & 255) == tag)) break;
        if (polls == MAX_POLLS) __trap();
    }
    position = (unsigned)high >> 8;
    return (high >> 32) << 32 | low >> 32;
}

__device__ inline Candidate reduce_warp(Candidate own)
{
    Candidate best;
    best.high = __reduce_max_sync(ALL_LANES, own.high);
    best.low = __reduce_max_sync(ALL_LANES, own.high == best.high ? own.low : 0);
    bool is_largest = own.high == best.high && own.low == best.low;
    best.order = __reduce_min_sync(ALL_LANES, is_largest ? own.order : ~0u);
    return best;
}

__device__ inline Candidate reduce_block(Word magnitude, unsigned order, Candidate *scratch)
{
    Candidate best = reduce_warp({(unsigned)(magnitude >> 32), (unsigned)magnitude, order});
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = best;
    __syncthreads();
    return reduce_warp(scratch[threadIdx.x % WARPS]);
}

// Applies the strip's swaps to the panel's other columns, and solves for U's rows up to `solve_stop`.
__device__ inline void update_other_columns(
    Shared &shared, REAL *panel, long long stride, int panel_width, int start, int width, int solve_stop)
{
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    // Entry t is row t for t < width, and then each pivot.
    if (threadIdx.x < 2 * width) {
        int row = threadIdx.x < width ? threadIdx.x : shared.pivots[threadIdx.x - width];
        for (int j = width - 1; j >= 0; j--) row = row == j ? shared.pivots[j] : row == shared.pivots[j] ? j : row;
        shared.sources[threadIdx.x] = row;
    }
    for (int first = blockIdx.x * WARPS; first < panel_width - width; first += gridDim.x * WARPS) {
        int offset = threadIdx.x % WARPS, other = first + offset;
        int column = other < start ? other : other + width;
        __syncthreads();
        for (int t = threadIdx.x / WARPS; t < 2 * width && column < panel_width; t += 32)
            shared.moved[t][offset] = panel[shared.sources[t] * stride + column];
        __syncthreads();
        if (first + warp >= start && first + warp + width < solve_stop) {
            REAL values[2];
            for (int half = 0; half < 2; half++)
                values[half] = lane + 32 * half < width ? shared.moved[lane + 32 * half][warp] : 0;
            for (int j = 0; j < width; j++) {
                REAL solved = __shfl_sync(ALL_LANES, j < 32 ? values[0] : values[1], j % 32);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    int row = lane + 32 * half;
                    if (row > j && row < width) values[half] -= shared.multipliers[row][j] * solved;
                }
            }
            for (int half = 0; half < 2; half++)
                if (lane + 32 * half < width) shared.moved[lane + 32 * half][warp] = values[half];
        }
        __syncthreads();
        for (int t = threadIdx.x / WARPS; t < 2 * width && column < panel_width; t += 32) {
            int row = t < width ? t : shared.pivots[t - width];
            if (t < width || row >= width) panel[row * stride + column] = shared.moved[t][offset];
        }
    }
}

// `panel` starts at the strip's diagonal row, and the strip at its column `start`. `mailbox` has
// 2 gridDim.x (WIDTH + 1) messages. It is zero before the first strip, whose `step` is 0, and `step`
// then counts the columns. Pivots are written relative to `pivot_offset` rows above `panel`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) factor_strip(
    REAL *panel, long long stride, long long row_count, long long panel_width, long long start,
    long long width, long long solve_stop, long long step, Message *mailbox, int *pivots,
    long long pivot_offset)
{
    __shared__ Shared shared;
    int first_row = blockIdx.x * THREADS;
    unsigned position = first_row + threadIdx.x;
    bool is_active = position < row_count;
    REAL row[WIDTH], *strip = panel + start;
#pragma unroll
    for (int first = 0; first < WIDTH; first += CHUNK) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            int r = (i * THREADS + threadIdx.x) / CHUNK, c = first + threadIdx.x % CHUNK;
            row[first + i] = first_row + r < row_count && c < width ? strip[(first_row + r) * stride + c] : 0;
        }
    }
#pragma unroll
    for (int first = 0; first < WIDTH; first += CHUNK) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            shared.chunk[(i * THREADS + threadIdx.x) / CHUNK][threadIdx.x % CHUNK] = row[first + i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < CHUNK; i++) row[first + i] = shared.chunk[threadIdx.x][i];
        __syncthreads();
    }

    // The row rotates left at each step, so that the loop indexes registers by constants only.
    for (int j = 0; j < WIDTH; j++) {
        REAL multiplier = 0, last = row[0];
        if (j < width) {
            // A block is never more than one step ahead of another, so two buffers suffice.
            unsigned tag = 1 + (step + j) % 255, sender_position;
            Message *headers = mailbox + (step + j) % 2 * gridDim.x * (WIDTH + 1), *rows = headers + gridDim.x;
            Word magnitude = is_active ? __double_as_longlong(fabs((double)row[0])) : 0;
            Candidate best = reduce_block(magnitude, (is_active ? position : NO_POSITION) << 8, shared.candidates[0]);
            if (threadIdx.x == 0) send(headers + blockIdx.x, (Word)best.high << 32 | best.low, best.order >> 8, tag);
            if (position == best.order >> 8) {
#pragma unroll
                for (int c = 0; c < WIDTH; c++) shared.own_row[c] = row[c];
            }
            __syncthreads();
            if (threadIdx.x < WIDTH)
                send(rows + blockIdx.x * WIDTH + threadIdx.x, __double_as_longlong(shared.own_row[threadIdx.x]), 0, tag);

            bool is_reader = threadIdx.x < gridDim.x;
            magnitude = receive(headers + threadIdx.x, is_reader, tag, sender_position);
            best = reduce_block(magnitude, is_reader ? sender_position << 8 | threadIdx.x : ~0u, shared.candidates[1]);
            unsigned pivot = best.order >> 8;
            if (threadIdx.x < (WIDTH + 31) / 32 * 32) {
                int c = threadIdx.x;
                Word bits = receive(rows + (best.order & 255) * WIDTH + c, c < WIDTH, tag, sender_position);
                REAL value = __longlong_as_double(bits);
                // The last j elements have been rotated there, and are multipliers.
                if (c < WIDTH) shared.pivot_row[c] = c < WIDTH - j ? value : 0;
                if (c < WIDTH && c >= WIDTH - j) shared.multipliers[j][c - (WIDTH - j)] = value;
                if (c == 0) shared.pivots[j] = pivot;
            }
            __syncthreads();
            is_active = is_active && position != pivot;
            position = position == pivot ? j : position == j ? pivot : position;
            if (is_active && shared.pivot_row[0] != 0) last = multiplier = row[0] / shared.pivot_row[0];
        }
#pragma unroll
        for (int c = 1; c < WIDTH; c++) row[c - 1] = row[c] - multiplier * shared.pivot_row[c];
        row[WIDTH - 1] = last;
    }

    if (blockIdx.x == 0 && threadIdx.x < width) pivots[threadIdx.x] = shared.pivots[threadIdx.x] + pivot_offset;
    shared.positions[threadIdx.x] = position;
    update_other_columns(shared, panel, stride, panel_width, start, width, solve_stop);
#pragma unroll
    for (int first = 0; first < WIDTH; first += CHUNK) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < CHUNK; i++) shared.chunk[threadIdx.x][i] = row[first + i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            int r = (i * THREADS + threadIdx.x) / CHUNK, c = threadIdx.x % CHUNK;
            if (shared.positions[r] < row_count && first + c < width)
                strip[shared.positions[r] * stride + first + c] = shared.chunk[r][c];
        }
    }
}
