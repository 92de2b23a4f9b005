// x·Wᵀ for a quantized W and only a few ROWS of x, as in decoding. Each weight is used so few times that packing it
// would cost more than the arithmetic. So it goes from its block to a register, and from there into the dot products.
//
// A work-item is a whole thread. It takes `share` rows of W, which are columns of the result, strictly one after
// another: memory serves one stream faster than several that are close together. It finishes LANES of them at a time.
#define A(row, k) ($load_a)
#define B(k, column) ($load_b)
#define A_RUN(row, k) ($load_a_run)
#define B_RUN(k, column) ($load_b_run)
typedef $number number;
typedef $vector vector;
enum {
    $constants
    CHAINS = 2,  // of multiply-adds, to hide their latency
};
$transpose

const index_t columns = $columns, depth = $depth, batch = 0;
$unravel_batch
const index_t begin = get_global_id(0) * $share, end = min(begin + $share, columns);
for (index_t left = begin; left < end; left += LANES) {
    const int width = min(end - left, (index_t)LANES);
    vector dots[ROWS][LANES];
    _Pragma("unroll 1") for (int c = 0; c < LANES; c++) {
        const index_t column = left + min(c, width - 1);  // past a ragged edge, the last is repeated
        vector sums[ROWS][CHAINS];
        UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < CHAINS; j++) sums[i][j] = 0;
        _Pragma("unroll 1") for (ulong step = 0; step < depth / STEP; step++) {  // a STEP is whole blocks
            const index_t k = step * STEP;
            UNROLL for (int line = 0; line < LINES_IN_A_STEP; line++)
                NEAR_PREFETCH((__global const uchar *)($b_address) + PREFETCH_DISTANCE + line * 64);
            UNROLL for (int j = 0; j < STEP / LANES; j++) {
                const vector weights = B_RUN(k + j * LANES, column);
                UNROLL for (int i = 0; i < ROWS; i++)
                    sums[i][j % CHAINS] = fma(A_RUN(i, k + j * LANES), weights, sums[i][j % CHAINS]);
            }
        }
        _Pragma("unroll 1") for (index_t k = depth / STEP * STEP; k < depth; k++)
            UNROLL for (int i = 0; i < ROWS; i++) sums[i][0].s0 = fma(A(i, k), B(k, column), sums[i][0].s0);
        UNROLL for (int i = 0; i < ROWS; i++) dots[i][c] = sums[i][0] + sums[i][1];
    }
    for (index_t row = 0; row < ROWS; row++) {
        ADD_UP_EACH(dots[row]);
        const number *finished = (const number *)dots[row];
        $epilogue
    }
}
