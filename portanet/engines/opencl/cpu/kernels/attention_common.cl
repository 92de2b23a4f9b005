// The tiling and the building blocks of attention_forward.cl and attention_gradient.cl. Read one of those first.
//
// A work-item is a whole thread. A *block* of rows of one side, queries or keys, stays resident in its private memory,
// while the other side is streamed through local memory, a *tile* of rows at a time.
//
//                              block[d][v]: BLOCK resident rows, transposed
//                              +-------------+-------------+
//                       depth  |    v = 0    |    v = 1    |    VECTORS vectors of LANES rows
//                              +-------------+-------------+
//        tile[j][d]
//       +------------+         +-------------+-------------+
//  TILE |            |         |       scores[j][v]        |    all that is ever held of the queries x keys matrix
//       +------------+         +-------------+-------------+
//           depth                  | the next tile
//                                  v
//
// Each resident row has a SIMD lane to itself. So a maximum or a sum over the streamed side never crosses lanes, and no
// two work-items add into one place.
typedef $number number;
typedef $vector vector;
typedef $run_type run;  // RUN neighbours in a row, which fill a SIMD register
enum {
    $constants
    BLOCK = VECTORS * LANES,
};
const index_t resident_rows = $resident_rows, streamed_rows = $streamed_rows;
const index_t blocks = (resident_rows + BLOCK - 1) / BLOCK;
const number scale = $scale;

// attention.py defines a macro for each operand, such as QUERY(row, d), which hides its strides and half precision.
$accessors

$transpose
#if $lanes == 1  // a scalar has no even and odd lanes
#undef TRANSPOSE
#define TRANSPOSE(square)
#endif
#define ALIGNED __attribute__((aligned(64)))
#define EXP(x) ($exp)
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)
#define EACH_TILE for (index_t tile_start = begin; tile_start < end; tile_start += TILE)
#define BLOCK_ROW(lane) (block_start + v * LANES + lane)
#define TILE_ROW(j) min(tile_start + j, streamed_rows - 1)

// Finds block number `block` of the head `batch`. A ragged last block is moved back to overlap the one before, and
// stores only the rows from `first_stored` on. The causal diagonal pairs resident row r with streamed row r + diagonal,
// and the streamed rows outside [begin, end) are hidden from the whole block, so they are skipped.
#define LOCATE_BLOCK(block)                                                                               \
    const index_t first_stored = (block) * BLOCK, block_start = min(first_stored, resident_rows - BLOCK); \
    const index_t diagonal = $diagonal;                                                                   \
    const index_t begin = CAUSAL && KEYS_RESIDENT ? max(block_start + diagonal, (index_t)0) : 0;          \
    const index_t end = CAUSAL && !KEYS_RESIDENT ? min(block_start + BLOCK + diagonal, streamed_rows) : streamed_rows

// Where the vector that begins at `d` of a row lies. The last of a ragged row is moved back, to overlap the one before.
#define WITHIN(d, width, lanes) (width % lanes && d > width - lanes ? width - lanes : d)

// Move vector `v` of a block from or to the operand X. If X_BY_ROWS, its accessor takes a vector along a row, and
// squares of those are transposed. Otherwise the accessor gathers or scatters a column, which is slower.
#define LOAD_BLOCK(block, X, width)                                            \
    if (X##_BY_ROWS) for (int at = 0; at < width; at += LANES) {               \
        const int d = WITHIN(at, width, LANES);                                \
        vector square[LANES];                                                  \
        UNROLL for (int i = 0; i < LANES; i++) square[i] = X(BLOCK_ROW(i), d); \
        TRANSPOSE(square);                                                     \
        UNROLL for (int i = 0; i < LANES; i++) block[d + i][v] = square[i];    \
    } else for (int d = 0; d < width; d++) block[d][v] = X(BLOCK_ROW(0), d)

#define STORE_BLOCK(block, X, width)                                          \
    if (X##_BY_ROWS) for (int at = 0; at < width; at += LANES) {              \
        const int d = WITHIN(at, width, LANES);                               \
        vector square[LANES];                                                 \
        UNROLL for (int i = 0; i < LANES; i++) square[i] = block[d + i][v];   \
        TRANSPOSE(square);                                                    \
        UNROLL for (int i = 0; i < LANES; i++) X(BLOCK_ROW(i), d, square[i]); \
    } else for (int d = 0; d < width; d++) X(BLOCK_ROW(0), d, block[d][v])

// tile[j] = X[row] for each j < count, where `row` is an expression in j.
#define PADDED(width) (width < RUN ? width : (width + RUN - 1) / RUN * RUN)
#define LOAD_TILE(tile, X, width, count, row)                                    \
    for (uint at = 0; at < count * PADDED(width); at += width < RUN ? 1 : RUN) { \
        const int j = at / PADDED(width), along = at % PADDED(width);            \
        const int d = width < RUN ? along : WITHIN(along, width, RUN);           \
        if (width < RUN) tile[j][d] = X(row, d);                                 \
        else vstore$run(X##_RUN(row, d), 0, &tile[j][d]);                        \
    }

// TILE_ROW pads a ragged tile with copies of the last row. Their weight is 0, but 0 · ∞ is NaN, so V and dO get zeros.
#define ZERO_PADDING(tile, width) \
    for (index_t j = streamed_rows - tile_start; j < TILE; j++) for (int d = 0; d < width; d++) tile[j][d] = 0

// The two products are register-blocked microkernels. Each number of the tile is broadcast and multiplied by every
// vector, for TILE_STEP, DEPTH_STEP or VALUE_DEPTH_STEP rows of the result at a time.
// DOTS: out[j][v] = factor · Σ_d tile[j][d] · block[d][v]
#define DOTS(out, block, tile, width, factor)                                                       \
    if (LANES == 1 && width % RUN == 0) {                                                           \
        ONE_ROW_DOTS(out, block, tile, width, factor);                                              \
    } else for (index_t j = 0; j < TILE; j += TILE_STEP) {                                          \
        vector sums[TILE_STEP][VECTORS];                                                            \
        UNROLL for (int i = 0; i < TILE_STEP; i++) EACH_VECTOR sums[i][v] = (vector)0;              \
        _Pragma("unroll 2") for (index_t d = 0; d < width; d++)                                     \
            UNROLL for (int i = 0; i < TILE_STEP; i++)                                              \
                EACH_VECTOR sums[i][v] = fma((vector)tile[j + i][d], block[d][v], sums[i][v]);      \
        UNROLL for (int i = 0; i < TILE_STEP; i++) EACH_VECTOR out[j + i][v] = sums[i][v] * factor; \
    }

// ACCUMULATE: block[d][v] = rescale · block[d][v] + Σ_j tile[j][d] · weights[j][v], where `rescale` may depend on v.
#define ACCUMULATE(block, weights, tile, width, rescale)                                         \
    if (LANES == 1 && width % RUN == 0) {                                                        \
        ONE_ROW_ACCUMULATE(block, weights, tile, width, rescale);                                \
    } else for (index_t d = 0; d < width; d += width##_STEP) {                                   \
        vector sums[width##_STEP][VECTORS];                                                      \
        UNROLL for (int i = 0; i < width##_STEP; i++) EACH_VECTOR sums[i][v] = (vector)0;        \
        _Pragma("unroll 1") for (index_t j = 0; j < TILE; j++)                                   \
            UNROLL for (int i = 0; i < width##_STEP; i++)                                        \
                EACH_VECTOR sums[i][v] = fma((vector)tile[j][d + i], weights[j][v], sums[i][v]); \
        UNROLL for (int i = 0; i < width##_STEP; i++)                                            \
            EACH_VECTOR block[d + i][v] = fma((vector)(rescale), block[d + i][v], sums[i][v]);   \
    }

// A block of one row, as in decoding, would use one lane. Its products are vectorized along the depth instead.
#if $lanes == 1
#define ONE_ROW_DOTS(out, block, tile, width, factor)                                \
    for (int j = 0; j < TILE; j++) {                                                 \
        run sums = (run)0;                                                           \
        UNROLL for (int d = 0; d < width; d += RUN)                                  \
            sums = fma(vload$run(0, &tile[j][d]), vload$run(0, block[0] + d), sums); \
        out[j][0] = $horizontal_sum * factor;                                        \
    }
#define ONE_ROW_ACCUMULATE(block, weights, tile, width, rescale)                                               \
    for (int v = 0, d = 0; d < width; d += RUN) {                                                              \
        run sums = (run)0;                                                                                     \
        UNROLL for (int j = 0; j < TILE; j++) sums = fma(vload$run(0, &tile[j][d]), (run)weights[j][v], sums); \
        vstore$run(fma((run)(rescale), vload$run(0, block[0] + d), sums), 0, block[0] + d);                    \
    }
#else
#define ONE_ROW_DOTS(out, block, tile, width, factor)
#define ONE_ROW_ACCUMULATE(block, weights, tile, width, rescale)
#endif

// Adds the mask's bias, and sets to −∞ the scores that are masked, beyond the causal diagonal, or of padding rows. Most
// tiles need none of that. `level` is the lane on the diagonal. Intel's runtime converts an int faster than a long.
const vector lane_numbers = (vector)($lane_numbers);
#define APPLY_MASK(scores)                                                                                      \
    const bool meets_diagonal = CAUSAL && (KEYS_RESIDENT ? tile_start < block_start + diagonal + BLOCK          \
                                                         : tile_start + TILE > block_start + diagonal);         \
    for (int j = 0; (HAS_MASK || meets_diagonal || tile_start + TILE > streamed_rows) && j < TILE; j++) {       \
        const index_t streamed = TILE_ROW(j);                                                                   \
        EACH_VECTOR {                                                                                           \
            const vector bias = BIAS(BLOCK_ROW(0), streamed), hidden = (vector)(-INFINITY);                     \
            vector score = bias == hidden ? hidden : scores[j][v] + bias;                                       \
            const index_t lane = streamed - diagonal - block_start - v * LANES;                                 \
            const vector level = (vector)(number)(int)(lane < 0 ? -1 : lane > LANES ? LANES : lane);            \
            if (CAUSAL) score = (KEYS_RESIDENT ? lane_numbers > level : lane_numbers < level) ? hidden : score; \
            scores[j][v] = tile_start + j < streamed_rows ? score : hidden;                                     \
        }                                                                                                       \
    }

// Dropout uses a counter-based generator, whose counter is a weight's index in (batch, queries, keys). So the gradient
// draws the same mask again, and none is stored. DRAW_DROPOUT draws for element [j][v], and DROP applies that draw.
#if $has_dropout
#define DRAW_DROPOUT                                                                                                 \
    const index_t first = KEYS_RESIDENT ? (batch * streamed_rows + (tile_start + j)) * resident_rows + BLOCK_ROW(0)  \
                                        : (batch * resident_rows + BLOCK_ROW(0)) * streamed_rows + (tile_start + j); \
    const long$n counters = $counters;                                                                               \
    const int$n is_kept = RANDOM_BITS(convert_uint$n(counters), convert_uint$n(counters >> 32)) >= DROPOUT_THRESHOLD
#define DROP(x) x = $scaled_if_kept
#else
#define DRAW_DROPOUT
#define DROP(x)
#endif
