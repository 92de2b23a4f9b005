$setup

// Softmax in one pass: when a tile raises the highest score so far, what has been summed fades to match.
vector query[DEPTH], mixed[VALUE_DEPTH];
for (int d = 0; d < DEPTH; d++) query[d] = $load_query;
for (int d = 0; d < VALUE_DEPTH; d++) mixed[d] = (vector)0;
vector highest = (vector)(-INFINITY), peak = (vector)0, total = (vector)0;

for (index_t front = begin; front < end; front += TILE) {
    $stage
    $scores
    const vector highest_before = highest;
    for (int j = 0; j < TILE; j++) highest = scores[j] > highest ? scores[j] : highest;
    peak = highest == (vector)(-INFINITY) ? (vector)0 : highest;
    const vector fade = exp(highest_before - peak);
    vector tile_total = (vector)0;
    for (int j = 0; j < TILE; j++) {
        scores[j] = exp(scores[j] - peak);
        tile_total += scores[j];
    }
    total = fade * total + tile_total;
    $mix_values
}

const vector share = total == (vector)0 ? (vector)0 : (vector)1 / total;
for (int d = 0; d < VALUE_DEPTH; d++) mixed[d] *= share;
$store
