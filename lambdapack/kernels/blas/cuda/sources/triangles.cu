// Copies of a triangle. Macros: REAL and PARTS as in row_sums.cu.

#define UNROLL 4

// For row-major matrices: target = source where min_diagonal <= column - row <= max_diagonal, and 0
// elsewhere. They may be one matrix.
extern "C" __global__ void copy_band(
    const REAL *source, long long source_stride, REAL *target, long long target_stride,
    long long real_count, long long min_diagonal, long long max_diagonal)
{
    long long row = blockIdx.x, first = (long long)blockIdx.y * blockDim.x * UNROLL + threadIdx.x;
    REAL values[UNROLL];
    bool is_written[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
        long long index = first + u * blockDim.x, diagonal = index / PARTS - row;
        bool is_kept = diagonal >= min_diagonal && diagonal <= max_diagonal;
        is_written[u] = index < real_count && !(is_kept && source == target);
        values[u] = is_written[u] && is_kept ? source[row * source_stride + index] : 0;
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
        if (is_written[u]) target[row * target_stride + first + u * blockDim.x] = values[u];
}

// Makes a square matrix Hermitian from its lower triangle. A block of 8 x 32 threads fills a square
// of order 32, and each of its warps reads and writes whole 32-byte sectors.
extern "C" __global__ void mirror_triangle(
    REAL *matrix, long long row_stride, long long column_stride, long long order)
{
    if (blockIdx.x < blockIdx.y) return;
    long long row = blockIdx.y * 32 + threadIdx.y;
#pragma unroll
    for (int u = 0; u < 4; u++) {
        long long column = blockIdx.x * 32 + 8 * u + threadIdx.x;
        if (column >= order || column < row) continue;
        const REAL *source = matrix + column * row_stride + row * column_stride;
        REAL *target = matrix + row * row_stride + column * column_stride;
        target[0] = source[0];
        if (PARTS == 2) target[1] = column == row ? 0 : -source[1];
    }
}
