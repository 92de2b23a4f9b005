// Flash-Decoding for CPU devices: attention for one query a head, which is bound by reading the keys and values.
//
// A work-item takes the ROWS heads that share their keys (grouped-query attention), so it reads those once for all. If
// that leaves cores idle, the keys that the causal mask shows are cut into parts, and attention_merge.cl joins them.
// A part's softmax is online, a CHUNK of keys at a time, as attention_forward.cl explains.
//
//     the workspace, for each head and part:   │ O, not yet divided by l (VALUE_DEPTH) │ m │ l │
#define EACH_ROW UNROLL for (int row = 0; row < ROWS; row++)
enum { CHUNK = 8 * LANES, VALUE_STEP = $value_step };
$accessors
$transpose

const index_t part = get_group_id(1);
const index_t shown = $shown, span = (shown + $parts * LANES - 1) / ($parts * LANES) * LANES;
const index_t end = min((part + 1) * span, shown);

vector query[ROWS][DEPTH / LANES], out[ROWS][VALUE_DEPTH / LANES], sums[ROWS];
number peaks[ROWS];
for (int row = 0; row < ROWS; row++) {
    for (int d = 0; d < DEPTH / LANES; d++) query[row][d] = QUERY(row, d * LANES);
    for (int d = 0; d < VALUE_DEPTH / LANES; d++) out[row][d] = 0;
    peaks[row] = -INFINITY, sums[row] = 0;
}

for (index_t first = part * span; first < end; first += CHUNK) {
    const int count = min(end - first, (index_t)CHUNK), vectors = (count + LANES - 1) / LANES;
    union { vector vectors[CHUNK / LANES]; number numbers[CHUNK]; } scores[ROWS];

    // The scores start as the mask's bias. A chunk that it hides, as a sliding window does, is never read.
    int is_seen = 0;
    for (int row = 0; row < ROWS; row++) {
        for (int j = 0; j < count; j++) is_seen |= (scores[row].numbers[j] = BIAS(row, first + j)) != -INFINITY;
        for (int j = count; j < vectors * LANES; j++) scores[row].numbers[j] = -INFINITY;
    }
    if (!is_seen) continue;

    for (int v = 0; v < vectors; v++) {  // S = scale · q Kᵀ + bias
        vector dots[ROWS][LANES];
        for (int j = 0; j < LANES; j++) {
            const index_t key = min(first + v * LANES + j, end - 1);
            vector dot[ROWS];
            EACH_ROW dot[row] = 0;
            UNROLL for (int d = 0; d < DEPTH / LANES; d++) {
                const vector numbers = KEY(key, d * LANES);
                PREFETCH(VALUE_ADDRESS(key, d * LANES));
                EACH_ROW dot[row] = fma(numbers, query[row][d], dot[row]);
            }
            EACH_ROW dots[row][j] = dot[row];
        }
        for (int row = 0; row < ROWS; row++) {
            ADD_UP_EACH(dots[row]);
            const vector bias = scores[row].vectors[v];
            scores[row].vectors[v] = bias == (vector)(-INFINITY) ? bias : dots[row][0] * $scale + bias;
        }
    }

    number rescale[ROWS];
    for (int row = 0; row < ROWS; row++) {  // P = exp(S − m), in place of S
        vector highest = (vector)peaks[row];
        for (int v = 0; v < vectors; v++) highest = scores[row].vectors[v] > highest ? scores[row].vectors[v] : highest;
        $find_peak
        const number safe_peak = peak == -INFINITY ? 0 : peak;  // since −∞ − −∞ is NaN
        rescale[row] = EXP((vector)(peaks[row] - safe_peak)).s0;
        peaks[row] = peak, sums[row] *= rescale[row];
        for (int v = 0; v < vectors; v++) sums[row] += scores[row].vectors[v] = EXP(scores[row].vectors[v] - safe_peak);
    }

    for (int d = 0; d < VALUE_DEPTH / LANES; d += VALUE_STEP) {  // O = rescale · O + P V
        vector mixed[ROWS][VALUE_STEP];
        EACH_ROW UNROLL for (int i = 0; i < VALUE_STEP; i++) mixed[row][i] = 0;
        for (int j = 0; j < count; j++) UNROLL for (int i = 0; i < VALUE_STEP; i++) {
            const vector numbers = VALUE(first + j, (d + i) * LANES);
            PREFETCH(KEY_ADDRESS(first + CHUNK + j, (d + i) * LANES));
            EACH_ROW mixed[row][i] = fma(numbers, (vector)scores[row].numbers[j], mixed[row][i]);
        }
        EACH_ROW UNROLL for (int i = 0; i < VALUE_STEP; i++)
            out[row][d + i] = fma(out[row][d + i], (vector)rescale[row], mixed[row][i]);
    }
}

for (int row = 0; row < ROWS; row++) {
    __global number *partial = PARTIAL(row, part);
    for (int d = 0; d < VALUE_DEPTH / LANES; d++) vstore$n(out[row][d], d, partial);
    $find_sum
    partial[VALUE_DEPTH] = peaks[row], partial[VALUE_DEPTH + 1] = sum;
}
