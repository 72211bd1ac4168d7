// Conversion of a matrix to int8 residues, and of int32 products of residues back to numbers.
// Macros: REAL and PARTS as in row_sums.cu; the others come from ozaki/moduli.py.
//
// A complex product is a real one of twice the inner size. Each left row is (re, im, re, im, ...).
// Each right row is expanded to two, (re, -im, ...) and (im, re, ...), which give a result's parts.

// Adding this rounds a double to an integer, which is then in the low bits of the significand.
#define ROUNDER 6755399441055744.0
#define GROUP 8

struct Operand {
    const REAL *matrix;
    long long row_stride, column_stride, is_expanded, is_conjugated;

    __device__ long long get_source_row(long long row) const {
        return PARTS == 2 && is_expanded ? row >> 1 : row;
    }

    __device__ double load(long long row, long long column) const {
        if (PARTS == 1) return matrix[row * row_stride + column * column_stride];
        bool is_imaginary = (column ^ (is_expanded ? row : 0)) & 1;
        bool is_negated = (is_imaginary && is_conjugated) != (is_expanded && (column & ~row & 1));
        double value =
            matrix[get_source_row(row) * row_stride + (column >> 1) * column_stride + is_imaginary];
        return is_negated ? -value : value;
    }

    // Each thread converts GROUP elements of one row. Adjacent blocks read adjacent memory.
    __device__ void locate_thread(long long row_count, long long &row, long long &column) const {
        unsigned row_blocks = (row_count + blockDim.y - 1) / blockDim.y;
        unsigned column_blocks = gridDim.x / row_blocks;
        bool is_row_major = column_stride < row_stride;
        row = is_row_major ? blockIdx.x / column_blocks : blockIdx.x % row_blocks;
        column = is_row_major ? blockIdx.x % column_blocks : blockIdx.x / row_blocks;
        row = row * blockDim.y + threadIdx.y;
        column = (column * blockDim.x + threadIdx.x) * GROUP;
    }
};

// The largest power of two that keeps each row's 2-norm within NORM_LIMIT. A row whose scale
// changes is converted again from column 0, and any other from `converted_columns`.
extern "C" __global__ void select_scales(
    const double *sums, long long row_count, long long converted_columns, double *scales,
    int *start_columns)
{
    long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= row_count) return;
    double squares = sums[2 * row + 1];
    double scale = squares > 0 ? ldexp(1.0, ilogb(NORM_LIMIT / sqrt(squares))) : 1.0;
    start_columns[row] = scale == scales[row] ? converted_columns : 0;
    scales[row] = scale;
}

// Writes plane l as the scaled, rounded rows modulo moduli[l], with zeros up to `padded_columns`.
extern "C" __global__ void convert_to_residues(
    const REAL *matrix, long long row_stride, long long column_stride, long long is_expanded,
    long long is_conjugated, long long row_count, long long column_count, long long padded_columns,
    const double *scales, const int *start_columns, signed char *planes, long long plane_stride,
    long long plane_row_stride)
{
    const int moduli[] = {MODULI}, limb_residues[] = {LIMB_RESIDUES};
    Operand operand = {matrix, row_stride, column_stride, is_expanded, is_conjugated};
    long long row, column;
    operand.locate_thread(row_count, row, column);
    if (row >= row_count || column >= padded_columns) return;
    if (column + GROUP <= start_columns[operand.get_source_row(row)]) return;
    double scale = scales[operand.get_source_row(row)], high[GROUP], low[GROUP];
#pragma unroll
    for (int t = 0; t < GROUP; t++) {
        double value = column + t < column_count ? operand.load(row, column + t) * scale : 0;
        // value = high LIMB + low, so that every later step is exact in a double.
        high[t] = sizeof(REAL) == 4 ? 0 : fma(value, 1 / LIMB, ROUNDER) - ROUNDER;
        low[t] = (fma(high[t], -LIMB, value) + ROUNDER) - ROUNDER;
    }
#pragma unroll
    for (int l = 0; l < MODULUS_COUNT; l++) {
        unsigned long long bytes = 0;
#pragma unroll
        for (int t = 0; t < GROUP; t++) {
            double congruent = sizeof(REAL) == 4 ? low[t] : fma(high[t], (double)limb_residues[l], low[t]);
            unsigned quotient = __double2loint(fma(congruent, 1.0 / moduli[l], ROUNDER));
            unsigned residue = (unsigned)__double2loint(congruent + ROUNDER) - quotient * moduli[l];
            bytes |= (unsigned long long)(residue & 255) << (8 * t);
        }
        *(unsigned long long *)(planes + l * plane_stride + row * plane_row_stride + column) = bytes;
    }
}

// Writes each row's magnitudes over its 2-norm as bfloat16, rounded down. A zero row and the rows
// up to `padded_rows` become ones: their products are exact, and must not lower the minimum.
extern "C" __global__ void convert_to_magnitudes(
    const REAL *matrix, long long row_stride, long long column_stride, long long is_expanded,
    long long is_conjugated, long long row_count, long long column_count, long long padded_columns,
    long long padded_rows, const double *sums, long long sums_stride, unsigned short *magnitudes)
{
    Operand operand = {matrix, row_stride, column_stride, is_expanded, is_conjugated};
    long long row, column;
    operand.locate_thread(padded_rows, row, column);
    if (row >= padded_rows || column >= padded_columns) return;
    double squares = row < row_count ? sums[operand.get_source_row(row) * sums_stride + 1] : 0;
    double scale = squares > 0 ? 1 / sqrt(squares) : 0;
    unsigned long long packed[2] = {0, 0};
#pragma unroll
    for (int t = 0; t < GROUP; t++) {
        if (column + t >= column_count) continue;
        float value = squares > 0 ? fabs(operand.load(row, column + t)) * scale : 1;
        packed[t / 4] |= (unsigned long long)(__float_as_uint(value) >> 16) << (16 * (t % 4));
    }
    unsigned long long *target = (unsigned long long *)(magnitudes + row * padded_columns + column);
    target[0] = packed[0];
    target[1] = packed[1];
}

struct __align__(8) Pair {
    int values[2];
};

// c = alpha x + beta c, where x is the integer with these residues over its two scales. Only the
// elements with min_diagonal <= column - row <= max_diagonal are written. Each thread has two reals.
extern "C" __global__ void reconstruct_product(
    const int *products, long long plane_stride, long long plane_row_stride, long long column_count,
    const double *left_scales, const double *right_scales, double alpha_real, double alpha_imaginary,
    double beta_real, double beta_imaginary, long long min_diagonal, long long max_diagonal,
    long long is_hermitian, REAL *c, long long row_stride)
{
    const int moduli[] = {MODULI};
    const double weights[][WORD_COUNT] = {WEIGHT_WORDS}, range[] = {RANGE_WORDS};
    long long row = blockIdx.y, column = 2 * ((long long)blockIdx.x * blockDim.x + threadIdx.x);
    if (column >= column_count) return;
    if ((column + 1) / PARTS - row < min_diagonal || column / PARTS - row > max_diagonal) return;

    // The Chinese remainder theorem, in words short enough for each sum to be exact.
    double words[2][WORD_COUNT] = {}, x[2];
#pragma unroll
    for (int l = 0; l < MODULUS_COUNT; l++) {
        Pair pair = *(const Pair *)(products + l * plane_stride + row * plane_row_stride + column);
#pragma unroll
        for (int t = 0; t < 2; t++) {
            double residue = pair.values[t] % moduli[l];
#pragma unroll
            for (int w = 0; w < WORD_COUNT; w++) words[t][w] = fma(residue, weights[l][w], words[t][w]);
        }
    }
#pragma unroll
    for (int t = 0; t < 2; t++) {
        double *word = words[t], estimate = 0;
#pragma unroll
        for (int w = 0; w < WORD_COUNT; w++) estimate = fma(estimate, WORD, word[w]);
        double quotient = fma(estimate, 1 / RANGE, ROUNDER) - ROUNDER, carry = 0;
        // With the carries propagated, an integer that a double can hold comes out exactly.
#pragma unroll
        for (int w = WORD_COUNT - 1; w >= 0; w--) {
            word[w] = fma(-quotient, range[w], word[w]) + carry;
            carry = w ? fma(word[w], 1 / WORD, ROUNDER) - ROUNDER : 0;
            word[w] = fma(carry, -WORD, word[w]);
        }
        x[t] = 0;
#pragma unroll
        for (int w = 0; w < WORD_COUNT; w++) x[t] = fma(x[t], WORD, word[w]);
        if (column + t < column_count) x[t] /= left_scales[row] * right_scales[(column + t) / PARTS];
    }

    REAL *target = c + row * row_stride + column;
    bool reads_target = beta_real != 0 || beta_imaginary != 0;
#if PARTS == 2
    double real = reads_target ? target[0] : 0, imaginary = reads_target ? target[1] : 0;
    bool is_real = is_hermitian && (column / 2 - row == min_diagonal || column / 2 - row == max_diagonal);
    if (is_real) imaginary = x[1] = 0;
    target[0] = (alpha_real * x[0] - alpha_imaginary * x[1]) + (beta_real * real - beta_imaginary * imaginary);
    target[1] = (alpha_real * x[1] + alpha_imaginary * x[0]) + (beta_real * imaginary + beta_imaginary * real);
#else
#pragma unroll
    for (int t = 0; t < 2; t++) {
        long long diagonal = column + t - row;
        if (column + t < column_count && diagonal >= min_diagonal && diagonal <= max_diagonal)
            target[t] = fma(alpha_real, x[t], reads_target ? beta_real * target[t] : 0.0);
    }
#endif
}
