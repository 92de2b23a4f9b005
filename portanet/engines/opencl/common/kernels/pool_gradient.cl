// The gradient of pooling, as a gather, which needs no atomics where windows overlap. A work-item takes element (y, x)
// of an image, and adds up its share of each window (v, u) whose tap (i, j) lies on it.
//
// Along an axis, once one such tap is found, the next is `taps_apart` later, in the window `windows_apart` earlier.
typedef $number number;
$sizes
const index_t y = $row, x = $column;
index_t first_i = 0, first_j = 0;
while (first_i < y_taps && (y + y_padding - first_i * y_dilation) % y_stride != 0) first_i++;
while (first_j < x_taps && (x + x_padding - first_j * x_dilation) % x_stride != 0) first_j++;
const index_t last_v = (y + y_padding - first_i * y_dilation) / y_stride;
const index_t last_u = (x + x_padding - first_j * x_dilation) / x_stride;

number result = 0;
for (index_t i = first_i, v = last_v; i < y_taps && v >= 0; i += y_taps_apart, v -= y_windows_apart) {
    for (index_t j = first_j, u = last_u; j < x_taps && u >= 0; j += x_taps_apart, u -= x_windows_apart) {
        if (v < y_windows && u < x_windows) result += $share;
    }
}
$store
