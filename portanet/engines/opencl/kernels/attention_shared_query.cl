// Attention for a GPU that has too few queries to give each work-item its own, as when decoding. A work-group takes one.
//
// It goes through the keys MEMBERS at a time. Each member scores one of them, and then mixes its own columns of all
// their values. Softmax takes one pass: when a tile raises the highest score so far, what has been summed fades to match.
typedef $number number;
typedef number vector;
enum {
    $constants
    LANES = 1,
    COLUMNS = (VALUE_DEPTH + MEMBERS - 1) / MEMBERS,
};
__local number query[DEPTH], scores[MEMBERS], weights[MEMBERS];

const index_t owns = $owns, others = $others;
const index_t batch = get_group_id(0) / owns, own = get_group_id(0) % owns;
$unravel_batch
const int member = get_local_id(0);
const index_t end = CAUSAL ? min(own + 1 + $shift, others) : others;

for (int d = member; d < DEPTH; d += MEMBERS) query[d] = $query;
barrier(CLK_LOCAL_MEM_FENCE);

const number hidden = -INFINITY;
number mixed[COLUMNS], highest = hidden, peak = 0, total = 0;
for (int v = 0; v < COLUMNS; v++) mixed[v] = 0;

for (index_t front = 0; front < end; front += MEMBERS) {
    const int count = min(end - front, (index_t)MEMBERS);
    number score = hidden;
    if (member < count) {
        const index_t other = front + member, v = 0;  // the mask's loader takes the query as a lane of vector v
        const number bias = $bias;
        number sum = 0;
        for (int d = 0; d < DEPTH; d++) sum = fma(query[d], $key, sum);
        if (bias != hidden) score = sum * $scale + bias;
    }
    scores[member] = score;
    barrier(CLK_LOCAL_MEM_FENCE);

    const number highest_before = highest;
    for (int j = 0; j < count; j++) highest = scores[j] > highest ? scores[j] : highest;
    peak = highest == hidden ? 0 : highest;
    weights[member] = exp(score - peak);
    barrier(CLK_LOCAL_MEM_FENCE);

    const number fade = exp(highest_before - peak);
    number tile_total = 0;
    for (int j = 0; j < count; j++) tile_total += weights[j];
    total = fade * total + tile_total;
    for (int v = 0; v < COLUMNS; v++) {
        const int d = min(member + v * MEMBERS, VALUE_DEPTH - 1);
        number sum = 0;
        for (index_t other = front; other < front + count; other++) sum = fma(weights[other - front], $value, sum);
        mixed[v] = fma(fade, mixed[v], sum);
    }
}

const number share = total == 0 ? 0 : 1 / total;
for (int v = 0, d = member; d < VALUE_DEPTH; v++, d += MEMBERS) {
    const number result = mixed[v] * share;
    $store
}
if (member == 0) {
    $store_statistics
}
