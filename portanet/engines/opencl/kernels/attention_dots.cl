// Each of the tile's rows against the owned ones, four at a time to keep the multipliers busy.
vector $dots[TILE];
for (int j = 0; j < TILE; j += 4) {
    vector sums[4] = {(vector)0, (vector)0, (vector)0, (vector)0};
    for (int d = 0; d < $width; d++) {
        #pragma unroll
        for (int i = 0; i < 4; i++) sums[i] = fma((vector)$tile[j + i][d], $owned[d], sums[i]);
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) $dots[j + i] = sums[i];
}
