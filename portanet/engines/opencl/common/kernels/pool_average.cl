// Average pooling. A work-item takes window (v, u), and skips the taps that lie on padding.
typedef $number number;
$sizes
const index_t v = $row, u = $column;
number total = 0;
for (int i = 0; i < y_taps; i++) {
    for (int j = 0; j < x_taps; j++) {
        const index_t y = v * y_stride + i - y_padding, x = u * x_stride + j - x_padding;
        if (y >= 0 && y < height && x >= 0 && x < width) total += $tap;
    }
}
const number result = total / $divisor;
$store
