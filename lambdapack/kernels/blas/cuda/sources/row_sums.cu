// Sums of magnitudes and of squares along the rows of a strided matrix, in a fixed order.
// Macros: REAL, the type of a component; PARTS, 1 for real elements and 2 for complex ones.

// Thread (row, lane) sums every lane_count-th element. `partials` is 2 x lane_count x row_count.
extern "C" __global__ void sum_rows(
    const REAL *matrix, long long row_stride, long long column_stride, long long row_count,
    long long column_count, long long lane_count, double *partials)
{
    long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= row_count * lane_count) return;
    // Adjacent threads read adjacent elements.
    bool is_row_major = column_stride < row_stride;
    long long row = is_row_major ? index / lane_count : index % row_count;
    long long lane = is_row_major ? index % lane_count : index / row_count;
    const REAL *values = matrix + row * row_stride;
    double magnitudes = 0, squares = 0;
#pragma unroll 8
    for (long long column = lane; column < column_count; column += lane_count) {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            double value = values[column * column_stride + part];
            magnitudes += fabs(value);
            squares = fma(value, value, squares);
        }
    }
    partials[lane * row_count + row] = magnitudes;
    partials[(lane_count + lane) * row_count + row] = squares;
}

// Adds `partials` to `sums`, which is row_count x 2. Lowers `min_cosine` to the least cosine between
// a nonzero row's magnitudes and a vector of ones, times 2^30, or to -1 if a row is out of range.
extern "C" __global__ void accumulate_row_sums(
    const double *partials, long long row_count, long long lane_count, long long total_length,
    double *sums, int *min_cosine)
{
    long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= row_count) return;
    double magnitudes = sums[2 * row], squares = sums[2 * row + 1];
#pragma unroll 8
    for (long long lane = 0; lane < lane_count; lane++) {
        magnitudes += partials[lane * row_count + row];
        squares += partials[(lane_count + lane) * row_count + row];
    }
    sums[2 * row] = magnitudes;
    sums[2 * row + 1] = squares;
    if (magnitudes == 0) return;
    // NaN fails this too. Within the range, the product of two rows' scales is a normal number.
    bool is_in_range = squares > 1e-240 && squares < 1e240;
    int cosine = is_in_range ? (int)(1073741824.0 * magnitudes / sqrt(squares * total_length)) : -1;
    if (cosine < *min_cosine) atomicMin(min_cosine, cosine);
}
