const index_t part = $outer, i = $middle, run = $inner * RUN;
index_t image = part * band / y_windows, v = part * band % y_windows;
number sums[RUN] = {0};
for (index_t line = 0; line < band && image < count; line++) {
    for (index_t first = 0; first < x_windows; first += STRIP) {
        LOAD_PIXELS
        number of_strip[RUN] = {0};  // summed apart, so that a long row loses fewer digits
        UNROLL for (int u = 0; u < STRIP; u++) {
            if (first + u >= x_windows) continue;
            const number cotangent = $b;
            UNROLL for (int j = 0; j < RUN; j++) of_strip[j] = fma(pixels[u * PITCH + j], cotangent, of_strip[j]);
        }
        UNROLL for (int j = 0; j < RUN; j++) sums[j] += of_strip[j];
    }
    if (++v == y_windows) v = 0, image++;
}
for (int at = 0; at < RUN; at++) {
    const index_t row = (part * y_taps + i) * x_taps + run + at;
    $epilogue
}
