// Joins the parts of attention_decode.cl. Each counts for exp(its m − the highest m). A query with no key gives zeros.
for (int row = 0; row < ROWS; row++) {
    number peak = -INFINITY, sum = 0;
    for (index_t p = 0; p < $parts; p++) peak = fmax(peak, PARTIAL(row, p)[VALUE_DEPTH]);
    peak = peak == -INFINITY ? 0 : peak;
    vector joined[VALUE_DEPTH / LANES];
    for (int d = 0; d < VALUE_DEPTH / LANES; d++) joined[d] = 0;
    for (index_t p = 0; p < $parts; p++) {
        __global const number *partial = PARTIAL(row, p);
        const vector weight = EXP((vector)(partial[VALUE_DEPTH] - peak));
        sum = fma(weight.s0, partial[VALUE_DEPTH + 1], sum);
        for (int d = 0; d < VALUE_DEPTH / LANES; d++) joined[d] = fma(weight, vload$n(d, partial), joined[d]);
    }
    const number inverse_sum = sum == 0 ? 0 : 1 / sum;
    for (int d = 0; d < VALUE_DEPTH / LANES; d++) {
        const vector result = joined[d] * inverse_sum;
        $store_out
    }
    $store_statistics
}
