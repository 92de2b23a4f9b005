$dots
for (int j = 0; j < TILE; j++) {
    const index_t other = min(front + j, others - 1);
    const vector bias = $bias, hidden = (vector)(-INFINITY);
    vector score = bias == hidden ? hidden : scores[j] * $scale + bias;
    const vector level = (vector)(number)(other - own);  // the lane whose row has the other's number
    if (CAUSAL) score = (OWNS_KEYS ? lane_numbers > level : lane_numbers < level) ? hidden : score;
    scores[j] = front + j < others ? score : hidden;
}
