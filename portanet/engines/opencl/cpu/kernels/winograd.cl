// A 3×3 convolution by Winograd's minimal filtering, F(2×2, 3×3), or its weight's gradient by F(3×3, 2×2).
// A *patch* of 4×4 pixels gives 2×2 results with 16 multiplications in place of 36. Each operand is transformed into
// 16 planes, the planes are multiplied as matrices, and the 16 sums are transformed back:
//
//                  rows       depth      A: 16 planes of    B: 16 planes of           16 sums become
//     convolution  patches    channels   patch × channel    channel × feature (3×3)   a patch's 2×2 results
//     gradient     channels   patches    patch × channel    patch × feature (2×2)     a filter's 3×3 taps
//
// A work-item is a whole thread, and takes blocks of rows and features in turn. The planes hold one slab of a block's
// depth. They lie in the work-item's part of the workspace, so they stay in its L2 cache. The transforms do too little
// arithmetic to hide a wait for memory, so what they need is prefetched while the planes before are multiplied.
//
// Source: Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", arXiv:1509.09308
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PIXELS(image, y, x, channel) ($load_a)
#define PIXEL_ADDRESS(image, y, x, channel) ($a_address)
#define B_RUN(image, y, x, channel, feature) ($load_b)
#define B_ADDRESS(image, y, x, channel, feature) ($b_address)
typedef $vector vector;
enum {
    $constants
    TILE_COLUMNS = TILE_VECTORS * LANES,
    CHUNKS = PREFETCHES ? 4 : 1,  // how often a tile stops to prefetch
    CACHE_LINE = 64,
    RUN_BYTES = RUN_LENGTH * sizeof(float),  // a block's channels or features, at one pixel or tap
    B_SIDE = IS_GRADIENT ? 2 : 3,
    RESULT_SIDE = 5 - B_SIDE,
    MOST_RUNS = MOST_ROWS * RESULT_SIDE * RESULT_SIDE * RESULT_ARRAYS  // results
              + (IS_GRADIENT ? MOST_DEPTH : MOST_ROWS) * 4 * 2         // two columns of each patch's pixels
              + MOST_DEPTH * B_SIDE * B_SIDE,                          // filters or cotangents
};

// The transforms along one axis, in place. The halves that the paper has in G are left to the last one.
#define PIXELS_TO_PLANES(a, b, c, d) { const vector sum = b + c, gap = c - b; a -= c, d = b - d, b = sum, c = gap; }
#define TAPS_TO_PLANES(a, b, c, d) { const vector ends = a + c; d = c, c = ends - b, b = ends + b; }
#define COTANGENTS_TO_PLANES(a, b, c, d) { d = -b, c = a - b, b = a + b; }
#define PLANES_TO_RESULTS(a, b, c, d) { a += 0.5f * (b + c), b = 0.5f * (b - c) - d; }
#define PLANES_TO_TAPS(a, b, c, d) { const vector mean = 0.5f * (b + c); a += mean, b = 0.5f * (b - c), c = mean + d; }
#define BOTH_AXES(transform, s) {                                                    \
    UNROLL for (int j = 0; j < 4; j++) transform(s[0][j], s[1][j], s[2][j], s[3][j]) \
    UNROLL for (int i = 0; i < 4; i++) transform(s[i][0], s[i][1], s[i][2], s[i][3]) \
}
#define EACH_OF(side) UNROLL for (int i = 0; i < side; i++) UNROLL for (int j = 0; j < side; j++)
// Declares the image that a patch is in, and the place (y, x) of its first result.
#define LOCATE(patch)                                                                                \
    const uint patch_row = (uint)(patch) / (uint)patches_across;                                     \
    const index_t image = patch_row / (uint)patches_down, y = 2 * (patch_row % (uint)patches_down);  \
    const index_t x = 2 * ((uint)(patch) % (uint)patches_across)
// The epilogue's row for result number `at` of row `r` of the block.
#define RESULT_ROW(r, at) \
    (IS_GRADIENT ? at * channels + top + r : (image * result_height + y + at / 2) * result_width + x + at % 2)

#define LEFT_OF(block) ((block) % column_blocks * COLUMNS)
#define TOP_OF(block) ((block) / column_blocks % row_blocks * block_rows)
#define PART_OF(block) ((block) / (column_blocks * row_blocks) % parts)
#define PREFETCH_LATER(address) (PREFETCHES ? runs[run_count++] = (__global const char *)(address) : 0)

$sizes
const index_t patches_down = (result_height + 1) / 2, patches_across = (result_width + 1) / 2;
const index_t row_blocks = (rows + block_rows - 1) / block_rows, column_blocks = (features + COLUMNS - 1) / COLUMNS;
__global float *a_planes = $workspace + scratch_start + get_global_id(0) * 16 * (A_PLANE + B_PLANE + SUM_PLANE) + LANES;
__global float *b_planes = a_planes + 16 * A_PLANE - LANES, *sums = b_planes + 16 * B_PLANE;

const index_t first_block = blocks * get_global_id(0) / items;
const bool blocks_share_filters = !IS_GRADIENT && depth <= block_depth && column_blocks == 1;

for (index_t block = first_block; block < blocks * (get_global_id(0) + 1) / items; block++) {
    const index_t left = LEFT_OF(block), top = TOP_OF(block), part = PART_OF(block);
    const index_t batch = block / (column_blocks * row_blocks * parts);
    $unravel_batch
    const index_t start = part * span, stop = min(start + span, depth);
    const int height = min(rows - top, block_rows), width = min(features - left, (index_t)COLUMNS);
    const int padded_width = (width + TILE_COLUMNS - 1) / TILE_COLUMNS * TILE_COLUMNS;

    for (index_t front = start; front < stop; front += block_depth) {
        const int slab = min(stop - front, block_depth);
        const index_t first_patch = IS_GRADIENT ? front : top, first_channel = IS_GRADIENT ? top : front;

        // A ragged last vector of channels or features is moved back to overlap the one before. A_PITCH leaves room.
        for (int p = 0; p < (IS_GRADIENT ? slab : height); p++) {
            LOCATE(first_patch + p);
            for (int c = 0; c < (IS_GRADIENT ? height : slab); c += LANES) {
                const index_t channel = min(first_channel + c, channels - LANES);
                vector square[4][4];
                EACH_OF(4) {
                    const index_t down = y + i - top_padding, across = x + j - left_padding;
                    const bool is_inside = (ulong)down < image_height && (ulong)across < image_width;
                    square[i][j] = is_inside ? PIXELS(image, down, across, channel) : 0;
                }
                BOTH_AXES(PIXELS_TO_PLANES, square)
                __global float *place = a_planes + p * A_PITCH + (channel - first_channel);
                EACH_OF(4) vstore$n(square[i][j], 0, place + (4 * i + j) * A_PLANE);
            }
        }
        const bool has_b_planes = blocks_share_filters && top > 0 && block > first_block;
        for (int k = 0; k < (has_b_planes ? 0 : slab); k++) {
            LOCATE(front + k);
            for (int c = 0; c < padded_width; c += LANES) {
                const index_t feature = min(left + c, features - LANES);
                vector square[4][4] = {0};
                EACH_OF(B_SIDE) {
                    if (!IS_GRADIENT) square[i][j] = B_RUN(0, i, j, (front + k), feature);
                    else if (y + i < result_height && x + j < result_width)
                        square[i][j] = B_RUN(image, (y + i), (x + j), 0, feature);
                }
                if (IS_GRADIENT) BOTH_AXES(COTANGENTS_TO_PLANES, square)
                else BOTH_AXES(TAPS_TO_PLANES, square)
                EACH_OF(4) vstore$n(square[i][j], 0, b_planes + (4 * i + j) * B_PLANE + k * COLUMNS + c);
            }
        }

        // List the runs to prefetch: the results, if this slab finishes them, and the next slab's operands.
        __global const char *runs[MOST_RUNS];
        int run_count = 0, prefetched = 0;
        const bool is_last = front + slab == stop;
        for (int r = 0; r < (is_last ? height : 0); r++) {
            LOCATE(top + r);
            UNROLL for (int at = 0; at < RESULT_SIDE * RESULT_SIDE; at++) {
                const index_t row = RESULT_ROW(r, at), column = left;
                $prefetch_epilogue
            }
        }
        const index_t next_left = LEFT_OF(block + is_last), next_top = TOP_OF(block + is_last);
        const index_t next_front = is_last ? PART_OF(block + 1) * span : front + slab;
        const int patches = IS_GRADIENT ? block_depth : block_rows;
        for (int p = 0; p < patches; p++) {  // patches overlap, so their middles and the outermost rows cover them
            LOCATE((IS_GRADIENT ? next_front : next_top) + p);
            const index_t channel = IS_GRADIENT ? next_top : next_front;
            for (int i = p < patches_across ? 0 : 1; i < (p + patches_across < patches ? 3 : 4); i++)
                UNROLL for (int j = 1; j < 3; j++)
                    PREFETCH_LATER(PIXEL_ADDRESS(image, (y + i - top_padding), (x + j - left_padding), channel));
            if (IS_GRADIENT) EACH_OF(2) PREFETCH_LATER(B_ADDRESS(image, (y + i), (x + j), 0, next_left));
        }
        if (!IS_GRADIENT && !blocks_share_filters) {  // in the order that they lie, which main memory serves faster
            EACH_OF(3) for (int k = 0; k < block_depth; k++)
                PREFETCH_LATER(B_ADDRESS(0, i, j, (next_front + k), next_left));
        }
        const int chunks = 16 * (padded_width / TILE_COLUMNS) * ((height + TILE_ROWS - 1) / TILE_ROWS) * CHUNKS;
        const int runs_per_chunk = (run_count + chunks - 1) / chunks;

        // The microkernel is that of matmul.cl: a tile of sums in registers, and a rank-1 update for each k.
        for (int plane = 0; plane < 16; plane++) {
            for (int c = 0; c < width; c += TILE_COLUMNS) {
                for (int r = 0; r < height; r += TILE_ROWS) {
                    __global const float *a_panel = a_planes + plane * A_PLANE;
                    __global const float *b_panel = b_planes + plane * B_PLANE + c;
                    __global const float *a_starts[TILE_ROWS];
                    UNROLL for (int i = 0; i < TILE_ROWS; i++)
                        a_starts[i] = a_panel + min(r + i, height - 1) * (IS_GRADIENT ? 1 : A_PITCH);
                    vector tile[TILE_ROWS][TILE_VECTORS] = {0};
                    long k = 0;
                    ROLLED for (uint chunk = 1; chunk <= CHUNKS; chunk++) {
                        ROLLED for (int i = 0; i < runs_per_chunk && prefetched < run_count; i++, prefetched++)
                            UNROLL for (int at = 0; at < RUN_BYTES; at += CACHE_LINE)
                                NEAR_PREFETCH(runs[prefetched] + at);
                        ROLLED for (; k < chunk * slab / CHUNKS; k++) {
                            vector b[TILE_VECTORS];
                            UNROLL for (int j = 0; j < TILE_VECTORS; j++) b[j] = vload$n(j, b_panel + k * COLUMNS);
                            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                                const vector a = a_starts[i][k * (IS_GRADIENT ? A_PITCH : 1)];
                                UNROLL for (int j = 0; j < TILE_VECTORS; j++) tile[i][j] = fma(a, b[j], tile[i][j]);
                            }
                        }
                    }
                    UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++) {
                        __global float *place = sums + plane * SUM_PLANE + (r + i) * COLUMNS + c;
                        vstore$n(front > start ? tile[i][j] + vload$n(j, place) : tile[i][j], j, place);
                    }
                }
            }
        }
    }

    for (int r = 0; r < height; r++) {
        float results[RESULT_SIDE * RESULT_SIDE][LANES + COLUMNS] __attribute__((aligned(64)));
        for (int c = 0; c < width; c += LANES) {
            vector square[4][4];
            EACH_OF(4) square[i][j] = vload$n(0, sums + (4 * i + j) * SUM_PLANE + r * COLUMNS + c);
            if (IS_GRADIENT) BOTH_AXES(PLANES_TO_TAPS, square)
            else BOTH_AXES(PLANES_TO_RESULTS, square)
            const int place = LANES + min((index_t)c, features - LANES - left);
            EACH_OF(RESULT_SIDE) vstore$n(square[i][j], 0, &results[i * RESULT_SIDE + j][place]);
        }
        LOCATE(top + r);
        for (int at = 0; at < RESULT_SIDE * RESULT_SIDE; at++) {
            if (!IS_GRADIENT && (y + at / 2 == result_height || x + at % 2 == result_width)) continue;
            const index_t row = RESULT_ROW(r, at);
            const float *finished = results[at] + LANES;
            $epilogue
        }
    }
}
