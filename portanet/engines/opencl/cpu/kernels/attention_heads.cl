// What attention_decode.cl and attention_merge.cl both begin with. A work-item has ROWS heads, from `first_head` on.
typedef $number number;
typedef $vector vector;
enum {
    $constants
};
const index_t batch = get_group_id(0);
$unravel_batch
const index_t first_head = $block * ROWS;
#define EXP(x) ($exp)
#define PARTIAL(row, part) ($workspace + ((batch * ROWS + (row)) * $parts + (part)) * (VALUE_DEPTH + LANES))
