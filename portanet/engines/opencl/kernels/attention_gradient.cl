$setup

// With p the softmax of the scores, a score's gradient is p · (grad·value − grad·out). That is symmetric in the two
// sides, so one kernel serves both: `deep` is the queries or the keys, and `wide` the cotangents or the values.
vector deep[DEPTH], deep_grad[DEPTH], wide[VALUE_DEPTH], wide_grad[VALUE_DEPTH];
for (int d = 0; d < DEPTH; d++) {
    deep[d] = $load_deep;
    deep_grad[d] = (vector)0;
}
for (int d = 0; d < VALUE_DEPTH; d++) {
    wide[d] = $load_wide;
    wide_grad[d] = (vector)0;
}

for (index_t front = begin; front < end; front += TILE) {
    $stage
    $scores
    $slopes
    for (int j = 0; j < TILE; j++) {
        const index_t other = min(front + j, others - 1);
        scores[j] = exp(scores[j] - $peak) * $share;
        slopes[j] = scores[j] * (slopes[j] - $dot) * $scale;
    }
    $mix
}
$store
