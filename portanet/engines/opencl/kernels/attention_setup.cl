// What the attention kernels share. None of them ever holds more than a tile of the queries × keys scores.
//
// A kernel *owns* the rows of one side, queries or keys, and goes through the *other* side a TILE of rows at a time.
// Each work-item owns VECTORS × LANES rows, one in each lane, so sums over the other side never cross lanes and no two
// work-items add into one place. On a CPU a work-item is alone in its group, and each number that it loads from a tile
// serves all its vectors. On a GPU it has one lane, and the MEMBERS of a group share each tile in local memory.
#define EACH_VECTOR _Pragma("unroll") for (int v = 0; v < VECTORS; v++)
typedef $number number;
typedef $vector vector;
enum {
    $constants
    OWNED = VECTORS * LANES,
};
__local number deep_tile[TILE][DEPTH], wide_tile[TILE][VALUE_DEPTH];

const index_t owns = $owns, others = $others;
const index_t groups = (owns + MEMBERS * OWNED - 1) / (MEMBERS * OWNED);
const index_t batch = get_group_id(0) / groups;
$unravel_batch
const int member = get_local_id(0);
const index_t group_start = get_group_id(0) % groups * MEMBERS * OWNED;
// At a ragged edge the rows are moved back to fit, and those before `start` are not stored.
const index_t start = group_start + member * OWNED;
const index_t own = min(start, owns - OWNED);
const vector lane_numbers = $lane_numbers;

// An owned row stands level with the other side's row whose number is greater by `shift`.
const index_t shift = $shift;
// Under a causal mask, whole tiles are hidden from the group, and are not read.
const index_t begin = CAUSAL && OWNS_KEYS ? max(min(group_start, owns - OWNED) + shift, (index_t)0) : 0;
const index_t end = CAUSAL && !OWNS_KEYS ? min(min(group_start + MEMBERS * OWNED, owns) + shift, others) : others;
