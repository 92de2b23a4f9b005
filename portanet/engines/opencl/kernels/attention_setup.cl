// What the attention kernels share. None of them ever holds more than a tile of the queries × keys scores.
//
// A kernel *owns* the rows of one side, queries or keys, and goes through the *other* side a TILE of rows at a time.
// Each work-item owns LANES rows, one in each lane of its vectors, so sums over the other side never cross lanes and no
// two work-items add into one place. On a CPU a work-item is alone in its group; on a GPU it has one lane, and the
// MEMBERS of a group share each tile in local memory.
typedef $number number;
typedef $vector vector;
enum {
    $constants
};
__local number deep_tile[TILE][DEPTH], wide_tile[TILE][VALUE_DEPTH];

const index_t owns = $owns, others = $others;
const index_t groups = (owns + MEMBERS * LANES - 1) / (MEMBERS * LANES);
const index_t batch = get_group_id(0) / groups;
$unravel_batch
const int member = get_local_id(0);
const index_t group_start = get_group_id(0) % groups * MEMBERS * LANES;
// At a ragged edge the rows are moved back to fit, and those before `start` are not stored.
const index_t start = group_start + member * LANES;
const index_t own = min(start, owns - LANES);
const vector lane_numbers = $lane_numbers;

// Under a causal mask, whole tiles are hidden from the group.
const index_t begin = CAUSAL && OWNS_KEYS ? min(group_start, owns - LANES) : 0;
const index_t end = CAUSAL && !OWNS_KEYS ? min(group_start + MEMBERS * LANES, others) : others;
