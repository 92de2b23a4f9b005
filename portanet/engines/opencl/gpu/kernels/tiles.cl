// What the tiled kernels are made of, after the hierarchy in CUTLASS's "Efficient GEMM in CUDA". A *slab* is a slice of
// an operand's tile along the depth, k. A *fragment* is the small matrix that a warp multiplies in one step.
//
//     global memory ── FETCH ──▶ registers ── STAGE ──▶ local memory ── ADD_PRODUCT ──▶ sums, in registers
//                     a slab, by the whole work-group                   fragments, by each warp
//
// Fragments are multiplied on a *unit*: plain multiply-adds, or a vendor's matrix instruction. Each unit_*.cl defines
//
//     a_fragment load_a(corner, outer_step, k_step, lane)     FRAGMENT_ROWS × FRAGMENT_DEPTH, from local memory
//     b_fragment load_b(corner, outer_step, k_step, lane)     FRAGMENT_DEPTH × FRAGMENT_COLUMNS
//     void multiply(sum_fragment sums, a, b)                  sums += a · b
//
// which all WARP lanes call together. The lanes form a grid of LANES_DOWN × LANES_ACROSS, and each holds LANE_ROWS ×
// LANE_COLUMNS of a fragment's sums. Their rows interleave in runs of ROW_RUN, and their columns in runs of COLUMN_RUN:
//
//         lane_x      0       1       0       1
//       lane_y 0    [0][0]    .     [0][1]    .        The sums of lane (0, 0), in a grid of 2 × 2 with runs of one.
//              1      .       .       .       .
//              0    [1][0]    .     [1][1]    .
//              1      .       .       .       .
#define INLINE __attribute__((always_inline))
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A warp holds DOWN × `across` fragments. These are the places in them of a lane's sums[i][j][r][c].
#define EACH_SUM(across) EACH(i, DOWN) EACH(j, across) EACH(r, LANE_ROWS) EACH(c, LANE_COLUMNS)
#define ROW_OF(i, r, lane_y) ((i) * FRAGMENT_ROWS + ((r) / ROW_RUN * LANES_DOWN + (lane_y)) * ROW_RUN + (r) % ROW_RUN)
#define COLUMN_OF(j, c, lane_x) \
    ((j) * FRAGMENT_COLUMNS + ((c) / COLUMN_RUN * LANES_ACROSS + (lane_x)) * COLUMN_RUN + (c) % COLUMN_RUN)

// Division by an invariant integer: n / d for n below 2³¹, as a multiplication by a reciprocal from the host.
#define DIVIDED(n, reciprocal, shift) ((index_t)(mul_hi((uint)(n), (uint)(reciprocal)) >> (shift)))

// An operand x, which slab.cl declares, is indexed by k, along the depth, and by `outer`: its row, or its column.
// A slab is read in vectors of up to 16 bytes, along whichever of the two is contiguous: its *lines*. ITEMS_PER_LINE
// work-items take neighbouring vectors. OUTER_OF and K_OF are where a work-item's vector number `load` begins.
#define LINE_OF(x, at) ((at) / x##_ITEMS_PER_LINE % x##_LINES)
#define START_OF(x, at) (((at) % x##_ITEMS_PER_LINE + (at) / x##_ITEMS_PER_LINE / x##_LINES * x##_ITEMS_PER_LINE) * x##_VECTOR)
#define PLACE_OF(x, along_line) \
    (along_line ? START_OF(x, local_id) + START_OF(x, load * GROUP) : LINE_OF(x, local_id) + LINE_OF(x, load * GROUP))
#define OUTER_OF(x) (int)PLACE_OF(x, !x##_LOADS_ALONG_K)
#define K_OF(x) (int)PLACE_OF(x, x##_LOADS_ALONG_K)
#define HAS_LOAD(x) ((load + 1) * GROUP <= x##_VECTORS || load * GROUP + local_id < x##_VECTORS)

// Start to read a slab into registers, with zeros outside the operand. Nothing waits for it until STAGE.
#define READ_VECTOR(x, read, into) {                                                    \
    const index_t outer = x##_first_outer + OUTER_OF(x), k = x##_first_k + K_OF(x);     \
    if (HAS_LOAD(x) & x##_HAS(outer, k)) into = read(outer, k);                         \
}
#define FETCH(x, from_outer, from_k) do {                                                         \
    x##_first_outer = from_outer, x##_first_k = from_k;                                           \
    EACH(load, x##_LOADS) x##_vectors[load] = 0;                                                  \
    if (x##_is_fetched) EACH(load, x##_LOADS) READ_VECTOR(x, x##_READ_ALIGNED, x##_vectors[load]) \
} while (0)

// Write the slab to local memory, transposed if the unit wants it so. One that is misaligned, or too large for the
// registers, was not fetched, and is read here in a loop. That starts from get_local_id: PoCL would put barriers in a
// loop that all work-items ran alike, and then take minutes to compile.
#define STAGE_VECTOR(x, tile, bits) if (HAS_LOAD(x)) {                                     \
    __local element *place = (tile) + OUTER_OF(x) * x##_OUTER_STEP + K_OF(x) * x##_K_STEP; \
    const int apart = x##_LOADS_ALONG_K ? x##_K_STEP : x##_OUTER_STEP;                     \
    const x##_vector vector = x##_CONVERT(bits);                                           \
    if (apart == 1) *(__local x##_vector *)place = vector;                                 \
    else { x##_SCATTER(vector, place, apart) }                                             \
}
#define STAGE(x, tile) do {                                                                     \
    if (x##_is_fetched) {                                                                       \
        EACH(load, x##_LOADS) STAGE_VECTOR(x, tile, x##_vectors[load])                          \
    } else _Pragma("unroll 1") for (uint at = get_local_id(0); at < x##_VECTORS; at += GROUP) { \
        const int load = at / GROUP;                                                            \
        x##_bits bits = 0;                                                                      \
        READ_VECTOR(x, x##_READ, bits)                                                          \
        STAGE_VECTOR(x, tile, bits)                                                             \
    }                                                                                           \
} while (0)

// sums += a · b over one slab. The tiles are given from the warp's first row and first column.
#define A_AT(x, tile, i, k) \
    load_a((tile) + (i) * FRAGMENT_ROWS * x##_OUTER_STEP + (k) * x##_K_STEP, x##_OUTER_STEP, x##_K_STEP, lane)
#define B_AT(x, tile, j, k) \
    load_b((tile) + (j) * FRAGMENT_COLUMNS * x##_OUTER_STEP + (k) * x##_K_STEP, x##_OUTER_STEP, x##_K_STEP, lane)
#define ADD_PRODUCT(sums, across, a, a_tile, b, b_tile)                        \
    UNROLL_STEPS for (int k = 0; k < b##_SLAB; k += FRAGMENT_DEPTH) {          \
        a_fragment left_factors[DOWN];                                         \
        EACH(i, DOWN) left_factors[i] = A_AT(a, a_tile, i, k);                 \
        EACH(j, across) {                                                      \
            const b_fragment right_factor = B_AT(b, b_tile, j, k);             \
            EACH(i, DOWN) multiply(sums[i][j], left_factors[i], right_factor); \
        }                                                                      \
    }
