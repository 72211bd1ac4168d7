// LAPACK's sequence of row swaps, as one permutation. Macros: REAL and PARTS as in row_sums.cu.

struct __align__(sizeof(REAL) * PARTS) Element {
    REAL parts[PARTS];
};

// Only rows 0 to count - 1 and the pivots can move. Entry t of the 2 count entries is one of those
// as a target, with the row that ends there as its source. A repeated row has equal entries.
extern "C" __global__ void trace_swaps(
    const int *pivots, long long count, long long is_reversed, int *sources, int *targets)
{
    long long t = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (t >= 2 * count) return;
    int target = t < count ? t : pivots[t - count], row = target;
    int j = is_reversed ? 0 : count - 1, step = is_reversed ? 1 : -1;
#pragma unroll 16
    for (int remaining = count; remaining > 0; remaining--, j += step) {
        int pivot = pivots[j];
        row = row == j ? pivot : row == pivot ? j : row;
    }
    sources[t] = row;
    targets[t] = target;
}

#define UNROLL 4

// Copies each moving row from its source to `buffer`, or with `is_scatter` from there to its target.
extern "C" __global__ void move_rows(
    Element *matrix, long long row_stride, long long column_stride, long long column_count,
    const int *sources, const int *targets, long long is_scatter, Element *buffer)
{
    long long t = blockIdx.x, first = (long long)blockIdx.y * blockDim.x * UNROLL + threadIdx.x;
    if (sources[t] == targets[t]) return;
    Element *row = matrix + (is_scatter ? targets[t] : sources[t]) * row_stride, values[UNROLL];
    buffer += t * column_count;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        long long column = first + u * blockDim.x;
        if (column < column_count) values[u] = is_scatter ? buffer[column] : row[column * column_stride];
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        long long column = first + u * blockDim.x;
        if (column < column_count) (is_scatter ? row[column * column_stride] : buffer[column]) = values[u];
    }
}
