// x·Wᵀ for a quantized W and only a few ROWS of x, as in decoding. It is bound by reading W, so nothing is staged.
//
// A team of work-items takes TOGETHER rows of W, which are columns of the result, and which share their reads of x.
// Its members decode LANES neighbouring weights each, so that their reads coalesce, and then reduce their dot products.
//
//     member    0        1        2        3        0        1
//     W      │ LANES  │ LANES  │ LANES  │ LANES  │ LANES  │ ...
//            └──────────── a block ──────────────┘
#define FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define A_RUN(row, k) ($load_a_run)
#define B_RUN(k, column) ($load_b_run)
typedef $number number;
typedef $vector vector;
enum {
    $constants
};

const index_t columns = $columns, depth = $depth, batch = 0;
$unravel_batch
const int member = local_id % TEAM;
const index_t left = (group * TEAMS + local_id / TEAM) * TOGETHER;

number dots[ROWS * TOGETHER];
FOR_EACH(at, ROWS * TOGETHER) dots[at] = 0;
#pragma unroll 2
for (index_t k = member * LANES; k < depth; k += TEAM * LANES) {
    vector inputs[ROWS];
    FOR_EACH(i, ROWS) inputs[i] = A_RUN(i, k);
    FOR_EACH(j, TOGETHER) {
        const vector weights = B_RUN(k, min(left + j, columns - 1));
        FOR_EACH(i, ROWS) {
            number total = dots[i * TOGETHER + j];
            $add_products
            dots[i * TOGETHER + j] = total;
        }
    }
}

// Every member gets each total, and keeps the one of its own number. So the epilogue is written once.
number kept = 0;
$reduce
const index_t row = member / TOGETHER, column = left + member % TOGETHER;
if (row < ROWS && column < columns) {
    $epilogue
}
