// Matrix product for CPU devices, in the style of BLIS: cache blocking, packed micropanels, and a microkernel that
// keeps a tile of sums in registers. With an image's windows as an operand it is also convolution, as an implicit GEMM.
//
// A work-item is a whole thread. It computes one block of the result, over one `part` of the depth if split-K is used.
//
//                                      width (NC)
//                                 +-----+-----+-----+
//                       slab (KC) |     |/////|     |   a slab of B, packed into micropanels: stays in L2
//                                 +-----+-----+-----+
//                  slab
//              +---------+        +-----+-----+-----+
//       height |/////////|        |     |#####|     |   a tile, TILE_ROWS x TILE_COLUMNS (MR x NR): in registers
//        (MC)  +---------+        +-----+-----+-----+
//              |         |        |     |     |     |
//              +---------+        +-----+-----+-----+
//    a micropanel of A: stays in L1      the block
//
// Packing reads the operands through A and B, or A_RUN and B_RUN, for LANES neighbours along the contiguous axis.
// So it absorbs transposes, strides, half precision and a convolution's windows. Past a ragged edge it repeats the last
// row or column, whose sums are never stored, so the microkernel has no branch. An operand is K-major if its contiguous
// axis is the depth. If A_IN_PLACE, A is not packed: element (row, k) is read from A_ROW(row)[A_OFFSET(k)].
//
// Source: github.com/flame/blis, docs/KernelsHowTo.md
#define A(row, k) ($load_a)
#define B(k, column) ($load_b)
#define A_RUN(row, k) ($load_a_run)
#define B_RUN(k, column) ($load_b_run)
#define A_ROW(row) ((__global const number *)($a_row))
#define A_OFFSET(k) ($a_offset)
typedef $number number;
typedef $vector vector;
enum {
    $constants
    TILE_COLUMNS = TILE_VECTORS * LANES,
    PADDED_ROWS = (GROUP_ROWS + LANES - 1) / LANES * LANES,
    A_ROW_STEP = A_K_MAJOR ? MAX_SLAB : 1,
    A_DEPTH_STEP = A_K_MAJOR ? 1 : PADDED_ROWS,
};
$transpose
// On a CPU, local memory is each thread's scratch space. `scratch` holds B's micropanels, and then the block's sums.
__local number a_panel[PADDED_ROWS * MAX_SLAB] __attribute__((aligned(64)));
__local number scratch[SCRATCH] __attribute__((aligned(64)));
#define B_PANEL(k, c) (scratch + ((c) / TILE_COLUMNS * $block_depth + (k)) * TILE_COLUMNS + (c) % TILE_COLUMNS)
#define SUMS(r) (scratch + ($block_depth + (r)) * $block_columns)

// One step of the microkernel: tile += column k of A's micropanel × row k of B's.
#define RANK_1_UPDATE(k) {                                                                       \
    vector b[TILE_VECTORS];                                                                      \
    UNROLL for (int j = 0; j < TILE_VECTORS; j++) b[j] = vload$n(j, b_panel + k * TILE_COLUMNS); \
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {                                                 \
        const vector a = (vector)(A_IN_PLACE ? a_starts[i][A_OFFSET(front + k)]                  \
                                             : a_tile[i * A_ROW_STEP + k * A_DEPTH_STEP]);       \
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) tile[i][j] = $multiply_add;                \
    }                                                                                            \
}

const index_t rows = $rows, columns = $columns;
const index_t part = $part, start = part * $span, stop = min(start + $span, (index_t)$depth);
const index_t row_blocks = (rows + $block_rows - 1) / $block_rows;
const index_t column_blocks = (columns + $block_columns - 1) / $block_columns;
const index_t block = get_global_id(0);
const index_t batch = block / (row_blocks * column_blocks);
$unravel_batch
const index_t top = block / column_blocks % row_blocks * $block_rows;
const index_t left = block % column_blocks * $block_columns;
const int height = min(rows - top, (index_t)$block_rows);
const int width = min(columns - left, (index_t)$block_columns);
const int padded_width = (width + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS;
$tabulate_block

for (index_t front = start; front < stop; front += $block_depth) {
    const int slab = min(stop - front, (index_t)$block_depth);
    $tabulate_slab

    // Pack B: whole vectors first, then what is left of the slab one number at a time.
    const int vector_depth = B_K_MAJOR ? slab / LANES * LANES : slab;
    const int vector_width = B_K_MAJOR ? padded_width : width / LANES * LANES;
    if (B_K_MAJOR) {
        for (int c = 0; c < vector_width; c += LANES) {
            for (int k = 0; k < vector_depth; k += LANES) {
                vector square[LANES];
                UNROLL for (int i = 0; i < LANES; i++) square[i] = B_RUN(front + k, min(left + c + i, columns - 1));
                TRANSPOSE(square);
                UNROLL for (int i = 0; i < LANES; i++) vstore$n(square[i], 0, B_PANEL(k + i, c));
            }
        }
    } else {
        for (int k = 0; k < vector_depth; k++)
            for (int c = 0; c < vector_width; c += LANES) vstore$n(B_RUN(front + k, left + c), 0, B_PANEL(k, c));
    }
    for (int k = B_K_MAJOR ? vector_depth : 0; k < slab; k++)
        for (int c = B_K_MAJOR ? 0 : vector_width; c < padded_width; c++)
            *B_PANEL(k, c) = B(front + k, min(left + c, columns - 1));

    // B's next slab, which may be the next block's first, and how far it has been prefetched. The inner axis is the
    // contiguous one.
    const bool is_last = front + slab == stop;
    const index_t next_front = is_last ? start : front + slab, next_left = is_last ? left + width : left;
    int b_outer = next_left < columns ? 0 : INT_MAX, b_inner = 0;
    uint a_prefetched;
    for (int r = 0; r < height; r += TILE_ROWS) {
        // Pack A, keeping its contiguous axis contiguous. If it is read in place, its loads overlap the arithmetic.
        // Down its columns, a group of micropanels is packed at once, so that each cache line is fetched once.
        const int in_group = r % GROUP_ROWS;
        const int group_height = min((int)GROUP_ROWS, (height - r + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS);
        if (!A_IN_PLACE && in_group == 0) {
            const int packed_depth = A_K_MAJOR ? slab / LANES * LANES : slab;
            const int packed_rows = min(rows - top - r, (index_t)group_height + LANES - 1) / LANES * LANES;
            if (A_K_MAJOR) {
                for (int k = 0; k < packed_depth; k += LANES)
                    UNROLL for (int i = 0; i < TILE_ROWS; i++)
                        vstore$n(A_RUN(min(top + r + i, rows - 1), front + k), 0, &a_panel[i * A_ROW_STEP + k]);
            } else {
                for (int k = 0; k < slab; k++)
                    UNROLL for (int i = 0; i < PADDED_ROWS; i += LANES)
                        if (i < packed_rows) vstore$n(A_RUN(top + r + i, front + k), 0, &a_panel[k * PADDED_ROWS + i]);
            }
            for (int i = A_K_MAJOR ? 0 : packed_rows; i < group_height; i++)
                for (int k = A_K_MAJOR ? packed_depth : 0; k < slab; k++)
                    a_panel[i * A_ROW_STEP + k * A_DEPTH_STEP] = A(min(top + r + i, rows - 1), front + k);
        }
        __local const number *a_tile = a_panel + in_group;
        if (in_group == 0) a_prefetched = 0;

        const int sums_row = $span > $block_depth ? r : 0;  // with one slab, every row of tiles reuses one place
        for (int c = 0; c < width; c += TILE_COLUMNS) {
            __local const number *b_panel = B_PANEL(0, c);
            vector tile[TILE_ROWS][TILE_VECTORS];
            UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++) tile[i][j] = 0;
            __global const number *a_starts[TILE_ROWS];
            UNROLL for (int i = 0; A_IN_PLACE && i < TILE_ROWS; i++) a_starts[i] = A_ROW(min(top + r + i, rows - 1));

            // The microkernel. Its loop over k is cut into CHUNKS, and a few cache lines are prefetched before each:
            // asked for all at once, they would hold up the loads that are needed now.
            long k = 0;
            _Pragma("unroll 1") for (long chunk = 0; chunk < CHUNKS; chunk++) {
                if (is_last) {  // prefetch what the epilogue will read and write for this tile
                    UNROLL for (uint i = 0; i < TILE_ROWS * TILE_VECTORS / CHUNKS; i++) {
                        const uint place = chunk * (TILE_ROWS * TILE_VECTORS / CHUNKS) + i;
                        const index_t row = min(top + r + place / TILE_VECTORS, rows - 1);
                        const index_t column = left + c + place % TILE_VECTORS * LANES;
                        $prefetch_epilogue
                    }
                }
                _Pragma("unroll 1") for (int i = 0; i < B_PREFETCHES && b_outer < (B_K_MAJOR ? width : slab); i++) {
                    const index_t k = next_front + (B_K_MAJOR ? b_inner : b_outer);
                    const index_t column = next_left + (B_K_MAJOR ? b_outer : b_inner);
                    PREFETCH($b_address);
                    b_inner += CACHE_LINE;
                    if (b_inner >= (B_K_MAJOR ? slab : width)) b_inner = 0, b_outer++;
                }
                UNROLL for (int i = 0; i < A_PREFETCHES; i++, a_prefetched++) {  // prefetch A's next group
                    const uint lines = A_K_MAJOR ? TILE_ROWS : (GROUP_ROWS + CACHE_LINE - 1) / CACHE_LINE;
                    const index_t next_group = top + r - in_group + GROUP_ROWS;
                    const index_t row = next_group + a_prefetched % lines * (A_K_MAJOR ? 1 : CACHE_LINE);
                    const index_t k = a_prefetched / lines * (A_K_MAJOR ? CACHE_LINE : 1);
                    if (k < slab) PREFETCH(A_ROW(min(row, rows - 1)) + A_OFFSET(front + k));
                }

                // Unrolled by hand, with leftover steps passed on to the next chunk. The compiler's unrolling would
                // give every chunk a remainder loop, and spill the tile's registers there.
                const long chunk_end = (ulong)(chunk + 1) * slab / CHUNKS;
                _Pragma("unroll 1") while (k + K_UNROLL - 1 < chunk_end)
                    UNROLL for (int step = 0; step < K_UNROLL; step++, k++) RANK_1_UPDATE(k);
            }
            _Pragma("unroll 1") for (; K_UNROLL > 1 && k < slab; k++) RANK_1_UPDATE(k);

            UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
                if (front > start) tile[i][j] += vload$n(j, SUMS(sums_row + i) + c);
                vstore$n(tile[i][j], j, SUMS(sums_row + i) + c);
            }
        }

        // After the last slab, the fused epilogue finishes these rows while they are in the cache.
        if (!is_last) continue;
        for (int i = 0; i < min((int)TILE_ROWS, height - r); i++) {
            const index_t row = top + r + i;
            __local const number *finished = SUMS(sums_row + i);
            $epilogue
        }
    }
}
