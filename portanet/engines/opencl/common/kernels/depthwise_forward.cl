const index_t image = $outer, v = $middle, first = $inner * STRIP;
// The pixels that the next row of windows adds.
for (index_t below = 0; PREFETCHES && below < y_stride; below++) {
    const index_t y = (v + 1) * y_stride + (y_taps - 1) * y_dilation - y_padding - below;
    for (index_t x = first * STRIDE; x < (first + STRIP) * STRIDE; x++) PREFETCH($pixel_address);
}
number sums[STRIP] = {0};
for (index_t i = 0; i < y_taps; i++) {
    for (index_t run = 0; run < x_taps; run += RUN) {
        LOAD_PIXELS
        UNROLL for (int j = 0; j < RUN; j++) {
            const number weight = $b;
            UNROLL for (int u = 0; u < STRIP; u++) sums[u] = fma(pixels[u * PITCH + j], weight, sums[u]);
        }
    }
}
for (int at = 0; at < STRIP && first + at < x_windows; at++) {
    const index_t row = (image * y_windows + v) * x_windows + first + at;
    $prefetch_results
    $epilogue
}
