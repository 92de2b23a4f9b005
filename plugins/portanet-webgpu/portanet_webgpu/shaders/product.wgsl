// Tiled GEMM, and with an image's windows as A, convolution as an implicit GEMM. A group computes one tile of the
// result. It stages a slab of depth of both operands in workgroup memory, in quads: four neighbouring rows of A, or
// columns of B. Each work-item keeps the sums of one or two quads of rows by one or two of columns in registers.
//
//                  b_slab   │ 0 │ 1 │ 2 │ 0 │ 1 │ 2 │   A work-item's quads lie apart, so that its neighbours
//                           ┌───┬───┬───┬───┬───┬───┐   read the ones between. Here are those of (x, y) = (1, 0).
//         a_slab   ─ 0 ─    │   │ * │   │   │ * │   │
//                  ─ 1 ─    │   │   │   │   │   │   │
//                  ─ 0 ─    │   │ * │   │   │ * │   │
//                  ─ 1 ─    └───┴───┴───┴───┴───┴───┘
$constants
const ROW_QUADS = ITEMS_DOWN * QUADS_DOWN;
const COLUMN_QUADS = ITEMS_ACROSS * QUADS_ACROSS;

let tiles_down: index_t = ($rows + 4 * ROW_QUADS - 1) / (4 * ROW_QUADS);
let tiles_across: index_t = ($columns + 4 * COLUMN_QUADS - 1) / (4 * COLUMN_QUADS);
let batch = group / (tiles_down * tiles_across);
let top = group / tiles_across % tiles_down * 4 * ROW_QUADS;
let left = group % tiles_across * 4 * COLUMN_QUADS;
let part = group_y;
let stop = min((part + 1) * $span, $depth);
let x = local_id % ITEMS_ACROSS;
let y = local_id / ITEMS_ACROSS;

$declare_sums
for (var start = part * $span; start < stop; start += SLAB) {
    stage_a(local_id, batch, top, start, stop);
    stage_b(local_id, batch, left, start, stop);
    workgroupBarrier();
    for (var k = 0; k < i32(min(stop - start, SLAB)); k++) {
        let a_first = k * ROW_QUADS + i32(y);
        let b_first = k * COLUMN_QUADS + i32(x);
        $add_products
    }
    workgroupBarrier();
}

// The epilogue is written once, in a loop over a copy of the sums. Indexing those would take them out of registers.
var finished = array($sums);
$locate_batch
for (var at = 0; at < 16 * QUADS_DOWN * QUADS_ACROSS; at++) {
    let down = index_t(at / (4 * QUADS_ACROSS));
    let across = index_t(at % (4 * QUADS_ACROSS));
    let row = top + (down / 4 * ITEMS_DOWN + y) * 4 + down % 4;
    let column = left + (across / 4 * ITEMS_ACROSS + x) * 4 + across % 4;
    if row < $rows && column < $columns {
        let total = finished[at / 4][at % 4];
        $epilogue
    }
}
