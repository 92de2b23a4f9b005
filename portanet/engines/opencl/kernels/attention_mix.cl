// Add the tile's rows, weighted, to the owned sums.
for (int d = 0; d < $width; d += $step) {
    vector sums[$step];
    #pragma unroll
    for (int i = 0; i < $step; i++) sums[i] = (vector)0;
    for (int j = 0; j < TILE; j++) {
        #pragma unroll
        for (int i = 0; i < $step; i++) sums[i] = fma((vector)$tile[j][d + i], $weights[j], sums[i]);
    }
    #pragma unroll
    for (int i = 0; i < $step; i++) $total[d + i] = $before$total[d + i] + sums[i];
}
