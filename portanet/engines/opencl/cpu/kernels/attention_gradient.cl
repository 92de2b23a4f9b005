// FlashAttention's backward pass for CPU devices. Each tile of weights P is recomputed from the forward pass's row
// maxima m and sums l. With dO the cotangent `grad`, and delta = Σ dO · O along each row:
//
//     S = scale · Q Kᵀ + mask      dP = dO Vᵀ                         dQ = dS K
//     P = exp(S − m) / l           dS = scale · P · (dP − delta)      dK = dSᵀ Q,  dV = Pᵀ dO
//
// dQ sums over the keys, and dK and dV over the queries. To do without atomics, the work is cut in one of two ways:
//
//             two launches, 3 + 4 products                        one pass, 5 products
//             keys                   keys                           keys
//          +---------+           +---+---+---+                 +---+---+---+
//  queries | ------> | dQ        | | | | | | |                 | | | | | | |  dQ, summed in the workspace
//          +---------+           | | | | | | |                 | | | | | | |
//          | ------> | dQ        | v | v | v |                 | v | v | v |
//          +---------+           +---+---+---+                 +---+---+---+
//                                   dK, dV                        dK, dV
//              a work-item for each block                  a work-item for whole heads
//
// attention_common.cl draws a block and a tile, and defines the other macros.
//
// Sources: github.com/triton-lang/triton, python/tutorials/06-fused-attention.py, for separate dQ and dK, dV loops;
// github.com/Dao-AILab/flash-attention, flash_attn/flash_attn_triton.py, for the one pass.
$common

// Turns S into P, and dP into dS, in place. Dropout applies to dP, and to the P that goes into dV.
#define SOFTMAX_GRADIENT(scores, score_grads)                                                                 \
    for (int j = 0; j < TILE; j++) EACH_VECTOR {                                                              \
        const index_t query_row = KEYS_RESIDENT ? TILE_ROW(j) : BLOCK_ROW(0);                                 \
        const vector weight = scores[j][v] = EXP(scores[j][v] - ROW_MAX(query_row)) * INVERSE_SUM(query_row); \
        DRAW_DROPOUT;                                                                                         \
        DROP(scores[j][v]);                                                                                   \
        DROP(score_grads[j][v]);                                                                              \
        score_grads[j][v] = weight * (score_grads[j][v] - DELTA(query_row)) * scale;                          \
    }

#if !$keys_resident  // ---- dQ: a block of queries is resident, and the keys and values are streamed ----

__local number key_tile[TILE][DEPTH] ALIGNED, value_tile[TILE][VALUE_DEPTH] ALIGNED;
const index_t batch = get_group_id(0) / blocks, block = get_group_id(0) % blocks;
$unravel_batch
LOCATE_BLOCK(block);

vector query[DEPTH][VECTORS], query_grad[DEPTH][VECTORS], grad[VALUE_DEPTH][VECTORS];
for (int v = 0; v < VECTORS; v++) {
    LOAD_BLOCK(query, QUERY, DEPTH);
    LOAD_BLOCK(grad, GRAD, VALUE_DEPTH);
    for (int d = 0; d < DEPTH; d++) query_grad[d][v] = (vector)0;
}
EACH_TILE {
    LOAD_TILE(key_tile, KEY, DEPTH, TILE, TILE_ROW(j));
    LOAD_TILE(value_tile, VALUE, VALUE_DEPTH, TILE, TILE_ROW(j));

    vector scores[TILE][VECTORS], score_grads[TILE][VECTORS];
    DOTS(scores, query, key_tile, DEPTH, scale);  // S
    APPLY_MASK(scores);
    DOTS(score_grads, grad, value_tile, VALUE_DEPTH, 1);  // dP
    SOFTMAX_GRADIENT(scores, score_grads);
    ACCUMULATE(query_grad, score_grads, key_tile, DEPTH, 1);  // dQ += dS K
}
for (int v = 0; v < VECTORS; v++) STORE_BLOCK(query_grad, QUERY_GRAD, DEPTH);

#else  // ---- dK and dV: a block of keys and values is resident, and the queries and dO are streamed ----

__local number query_tile[TILE][DEPTH] ALIGNED, grad_tile[TILE][VALUE_DEPTH] ALIGNED;
#if $one_pass
__local number key_rows[BLOCK][DEPTH] ALIGNED;  // the block's keys again, not transposed
__global number *query_grad = WORKSPACE;        // one head's dQ, with room for a tile of padding
enum { PITCH = PADDED(DEPTH) };                 // each vector has its own room there, even one that overlaps
const index_t first_head = get_group_id(0) * HEADS_EACH, end_head = min(first_head + HEADS_EACH, (index_t)HEADS);
const index_t first_block = 0, end_block = blocks;
#else
const index_t first_head = get_group_id(0) / blocks, end_head = first_head + 1;
const index_t first_block = get_group_id(0) % blocks, end_block = first_block + 1;
#endif

for (index_t batch = first_head; batch < end_head; batch++) {
    $unravel_batch
    #if $one_pass
    for (index_t at = 0; at < (streamed_rows + TILE) * PITCH; at += RUN) vstore$run((run)0, 0, query_grad + at);
    #endif

    for (index_t block = first_block; block < end_block; block++) {
        LOCATE_BLOCK(block);
        #if $one_pass
        LOAD_TILE(key_rows, KEY_ROWS, DEPTH, BLOCK, block_start + j);
        #endif
        vector key[DEPTH][VECTORS], key_grad[DEPTH][VECTORS];
        vector value[VALUE_DEPTH][VECTORS], value_grad[VALUE_DEPTH][VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            LOAD_BLOCK(key, KEY, DEPTH);
            LOAD_BLOCK(value, VALUE, VALUE_DEPTH);
            for (int d = 0; d < DEPTH; d++) key_grad[d][v] = (vector)0;
            for (int d = 0; d < VALUE_DEPTH; d++) value_grad[d][v] = (vector)0;
        }

        EACH_TILE {
            LOAD_TILE(query_tile, QUERY, DEPTH, TILE, TILE_ROW(j));
            LOAD_TILE(grad_tile, GRAD, VALUE_DEPTH, TILE, TILE_ROW(j));
            ZERO_PADDING(grad_tile, VALUE_DEPTH);

            vector scores[TILE][VECTORS], score_grads[TILE][VECTORS];
            DOTS(scores, key, query_tile, DEPTH, scale);  // Sᵀ
            APPLY_MASK(scores);
            DOTS(score_grads, value, grad_tile, VALUE_DEPTH, 1);  // dPᵀ
            SOFTMAX_GRADIENT(scores, score_grads);
            ACCUMULATE(key_grad, score_grads, query_tile, DEPTH, 1);    // dK += dSᵀ Q
            ACCUMULATE(value_grad, scores, grad_tile, VALUE_DEPTH, 1);  // dV += Pᵀ dO

            #if $one_pass
            // dQ += dS K. This sums over the keys, which lie in the lanes, so here dS is broadcast and the vectors run
            // along the depth. The keys before `first_stored` were counted by the block before.
            number ds[TILE][BLOCK] ALIGNED;
            for (index_t j = 0; j < TILE; j++) EACH_VECTOR vstore$run(score_grads[j][v], v, ds[j]);
            enum { RUNS = PITCH % (2 * RUN) ? 1 : 2 };
            for (index_t j = 0; j < TILE; j += TILE_STEP) for (index_t d = 0; d < DEPTH; d += RUNS * RUN) {
                run sums[TILE_STEP][RUNS];
                __global number *corner = query_grad + (tile_start + j) * PITCH + d;
                UNROLL for (int i = 0; i < TILE_STEP * RUNS; i++) sums[i / RUNS][i % RUNS] = (run)0;
                _Pragma("unroll 1") for (index_t k = first_stored - block_start; k < BLOCK; k++)
                    UNROLL for (int i = 0; i < TILE_STEP; i++) UNROLL for (int r = 0; r < RUNS; r++) {
                        const run keys = vload$run(0, &key_rows[k][WITHIN(d + r * RUN, DEPTH, RUN)]);
                        sums[i][r] = fma((run)ds[j + i][k], keys, sums[i][r]);
                    }
                UNROLL for (int i = 0; i < TILE_STEP; i++) UNROLL for (int r = 0; r < RUNS; r++)
                    vstore$run(vload$run(r, corner + i * PITCH) + sums[i][r], r, corner + i * PITCH);
            }
            #endif
        }

        for (int v = 0; v < VECTORS; v++) {
            STORE_BLOCK(key_grad, KEY_GRAD, DEPTH);
            STORE_BLOCK(value_grad, VALUE_GRAD, VALUE_DEPTH);
        }
    }

    #if $one_pass
    for (index_t row = 0; row < streamed_rows; row++) for (index_t d = 0; d < DEPTH; d += RUN) {
        const run sums = vload$run(0, query_grad + row * PITCH + d);
        QUERY_GRAD_RUN(row, WITHIN(d, DEPTH, RUN), sums);
    }
    #endif
}

#endif
