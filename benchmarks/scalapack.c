/* Runs one ScaLAPACK routine on a random float64 matrix. scalapack.py builds and starts it.
 *
 * Arguments: ROUTINE ROWS COLS BLOCK GRID_ROWS GRID_COLS, with ROWS >= COLS
 * (equal for potrf, getrf and getri, which includes getrf).
 * Output, in three lines: "started" when the timer starts; the seconds when it stops; and then
 * the scaled residual of a random probe, and the number of BLAS threads.
 */
#include <float.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int numroc_(), indxl2g_(), openblas_get_num_threads(void);
void Cblacs_get(), Cblacs_gridinit(), Cblacs_gridinfo(), descinit_();
void pdpotrf_(), pdgetrf_(), pdgetri_(), pdgeqrf_(), pdgemm_(), pdsyrk_();
void pdgemv_(), pdsymv_(), pdtrmv_(), pdgetrs_(), pdormqr_(), pdaxpy_(), pdnrm2_();

typedef struct {
    int rows, cols, local_rows, local_cols, descriptor[9];
    double *values;
} Matrix;

static int context, block, grid_rows, grid_cols, my_row, my_col, rank, info;
static int ZERO = 0, ONE = 1;
static double ZERO_D = 0, ONE_D = 1, MINUS_ONE = -1, started;

/* The arguments by which ScaLAPACK takes a whole matrix, or a whole column vector. */
#define WHOLE(a) (a).values, &ONE, &ONE, (a).descriptor
#define VECTOR(v) WHOLE(v), &ONE

static Matrix make_zeros(int rows, int cols) {
    Matrix a = {.rows = rows, .cols = cols};
    a.local_rows = numroc_(&rows, &block, &my_row, &ZERO, &grid_rows);
    a.local_cols = numroc_(&cols, &block, &my_col, &ZERO, &grid_cols);
    int stride = a.local_rows > 0 ? a.local_rows : 1;
    descinit_(a.descriptor, &rows, &cols, &block, &block, &ZERO, &ZERO, &context, &stride, &info);
    a.values = calloc((size_t)stride * (a.local_cols + 1), sizeof(double));
    if (!a.values || info) MPI_Abort(MPI_COMM_WORLD, 1);
    return a;
}

/* Fills the first `filled` rows with random numbers, and adds `shift` to the diagonal. */
static Matrix make_random(int rows, int cols, int filled, double shift) {
    Matrix a = make_zeros(rows, cols);
    double *next = a.values;
    for (int j = 1; j <= a.local_cols; j++) {
        int col = indxl2g_(&j, &block, &my_col, &ZERO, &grid_cols);
        for (int i = 1; i <= a.local_rows; i++) {
            int row = indxl2g_(&i, &block, &my_row, &ZERO, &grid_rows);
            *next++ = row > filled ? 0 : drand48() - 0.5 + shift * (row == col);
        }
    }
    return a;
}

static Matrix copy_matrix(Matrix a) {
    Matrix copy = make_zeros(a.rows, a.cols);
    memcpy(copy.values, a.values, sizeof(double) * a.local_rows * a.local_cols);
    return copy;
}

static Matrix multiply(char *transpose, Matrix a, Matrix v) {
    Matrix product = make_zeros(v.rows, 1);
    pdgemv_(transpose, &a.rows, &a.cols, &ONE_D, WHOLE(a), VECTOR(v), &ZERO_D, VECTOR(product));
    return product;
}

static Matrix multiply_symmetric(Matrix lower, Matrix v) {
    Matrix product = make_zeros(v.rows, 1);
    pdsymv_("L", &lower.cols, &ONE_D, WHOLE(lower), VECTOR(v), &ZERO_D, VECTOR(product));
    return product;
}

static void apply_triangle(char *triangle, char *transpose, char *diagonal, Matrix a, Matrix v) {
    pdtrmv_(triangle, transpose, diagonal, &a.cols, WHOLE(a), VECTOR(v));
}

static double compute_residual(Matrix actual, Matrix expected) {
    double error = 0, size = 0;
    pdaxpy_(&actual.rows, &MINUS_ONE, VECTOR(expected), VECTOR(actual));
    pdnrm2_(&actual.rows, &error, VECTOR(actual));
    pdnrm2_(&actual.rows, &size, VECTOR(expected));
    return error / (size * actual.rows * DBL_EPSILON);
}

static void start_timer(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) puts("started");
    started = MPI_Wtime();
}

static void stop_timer(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%.6f\n", MPI_Wtime() - started);
    if (info) MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each job times its routine, then compares the result's product with `v` to the input's. */

static double potrf(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, n), expected = multiply_symmetric(a, v);
    start_timer();
    pdpotrf_("L", &n, WHOLE(a), &info, 1L);
    stop_timer();
    apply_triangle("L", "T", "N", a, v);
    apply_triangle("L", "N", "N", a, v);
    return compute_residual(v, expected);
}

static double getrf(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, 0), original = copy_matrix(a), solution = multiply("N", a, v);
    int *pivots = calloc(a.local_rows + block, sizeof(int));
    start_timer();
    pdgetrf_(&m, &n, WHOLE(a), pivots, &info);
    stop_timer();
    pdgetrs_("N", &n, &ONE, WHOLE(a), pivots, WHOLE(solution), &info, 1L);
    return compute_residual(multiply("N", original, solution), multiply("N", original, v));
}

static double getri(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, 0), original = copy_matrix(a);
    int size = block * (a.local_rows + block), index_size = 4 * (n + block * grid_cols * grid_rows);
    int *pivots = calloc(a.local_rows + block, sizeof(int));
    int *indices = calloc(index_size, sizeof(int));
    double *work = calloc(size, sizeof(double));
    start_timer();
    pdgetrf_(&m, &n, WHOLE(a), pivots, &info);
    if (!info) pdgetri_(&n, WHOLE(a), pivots, work, &size, indices, &index_size, &info);
    stop_timer();
    /* An inverse's residual grows with the condition number, which is of the order of n here. */
    return compute_residual(multiply("N", a, multiply("N", original, v)), v) / n;
}

static double geqrf(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, 0), expected = multiply("N", a, v);
    int size = block * (a.local_rows + a.local_cols + 3 * block);
    double *tau = calloc(n, sizeof(double)), *work = calloc(size, sizeof(double));
    start_timer();
    pdgeqrf_(&m, &n, WHOLE(a), tau, work, &size, &info);
    stop_timer();
    apply_triangle("U", "N", "N", a, v);
    pdormqr_("L", "N", &m, &ONE, &n, WHOLE(a), tau, WHOLE(v), work, &size, &info, 1L, 1L);
    return compute_residual(v, expected);
}

static double gemm(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, 0), b = make_random(n, n, n, 0), c = make_zeros(m, n);
    start_timer();
    pdgemm_("N", "N", &m, &n, &n, &ONE_D, WHOLE(a), WHOLE(b), &ZERO_D, WHOLE(c));
    stop_timer();
    return compute_residual(multiply("N", c, v), multiply("N", a, multiply("N", b, v)));
}

static double syrk(int m, int n, Matrix v) {
    Matrix a = make_random(m, n, m, 0), c = make_zeros(n, n);
    start_timer();
    pdsyrk_("L", "T", &n, &m, &ONE_D, WHOLE(a), &ZERO_D, WHOLE(c));
    stop_timer();
    return compute_residual(multiply_symmetric(c, v), multiply("T", a, multiply("N", a, v)));
}

static const struct {
    char *name;
    double (*run)(int, int, Matrix);
} JOBS[] = {{"potrf", potrf}, {"getrf", getrf}, {"getri", getri},
            {"geqrf", geqrf}, {"gemm", gemm},   {"syrk", syrk}};

int main(int argc, char **argv) {
    double (*run)(int, int, Matrix) = NULL;
    for (size_t k = 0; argc == 7 && k < sizeof JOBS / sizeof *JOBS; k++)
        if (strcmp(argv[1], JOBS[k].name) == 0) run = JOBS[k].run;
    if (!run) {
        fputs("usage: potrf|getrf|getri|geqrf|gemm|syrk ROWS COLS BLOCK GRID_ROWS GRID_COLS\n",
              stderr);
        return EXIT_FAILURE;
    }
    int rows = atoi(argv[2]), cols = atoi(argv[3]);
    block = atoi(argv[4]), grid_rows = atoi(argv[5]), grid_cols = atoi(argv[6]);

    MPI_Init(NULL, NULL);
    setlinebuf(stdout);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    Cblacs_get(-1, 0, &context);
    Cblacs_gridinit(&context, "Row", grid_rows, grid_cols);
    Cblacs_gridinfo(context, &grid_rows, &grid_cols, &my_row, &my_col);
    srand48(rank);

    double error = run(rows, cols, make_random(rows, 1, cols, 0));
    if (rank == 0) printf("%g %d\n", error, openblas_get_num_threads());
    return MPI_Finalize();
}
