// Norms along the rows of a strided matrix, in a fixed order. Macros: REAL and PARTS as in
// row_sums.cu; POWER, which is 1, 2, or 0 for the largest magnitude.

// Squares outside this range are summed at another scale, as in Blue's algorithm.
#define LARGE 0x1p+450
#define SMALL 0x1p-450
#define RESCALE 0x1p+600

// Thread (row, lane) reduces every lane_count-th element. `norms` is lane_count x row_count.
extern "C" __global__ void reduce_rows(
    const REAL *matrix, long long row_stride, long long column_stride, long long row_count,
    long long column_count, long long lane_count, double *norms)
{
    long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= row_count * lane_count) return;
    bool is_row_major = column_stride < row_stride;
    long long row = is_row_major ? index / lane_count : index % row_count;
    long long lane = is_row_major ? index % lane_count : index / row_count;
    const REAL *values = matrix + row * row_stride;
    double total = 0, large = 0, small = 0;
#pragma unroll 8
    for (long long column = lane; column < column_count; column += lane_count) {
        const REAL *element = values + column * column_stride;
        double value = PARTS == 1 ? fabs((double)element[0]) : hypot((double)element[0], (double)element[1]);
        if (POWER == 0) total = value > total || value != value ? value : total;
        if (POWER == 1) total += value;
        if (POWER == 2) {
            bool is_large = value > LARGE, is_small = value < SMALL;
            value *= is_large ? 1 / RESCALE : is_small ? RESCALE : 1;
            value *= value;
            large += is_large ? value : 0;
            small += is_small ? value : 0;
            total += is_large || is_small ? 0 : value;
        }
    }
    // hypot would turn NaN beside infinity into infinity.
    if (POWER == 2 && total == total)
        total = hypot(hypot(sqrt(small) / RESCALE, sqrt(total)), sqrt(large) * RESCALE);
    norms[lane * row_count + row] = total;
}
