// Max pooling. A work-item takes window (v, u), skips the taps that lie on padding, and notes the first that wins.
typedef $number number;
$sizes
const index_t v = $row, u = $column;
const int nobody = y_taps * x_taps;
$integer winner = nobody;
number result = $lowest;
for (int i = 0; i < y_taps; i++) {
    for (int j = 0; j < x_taps; j++) {
        const index_t y = v * y_stride + i * y_dilation - y_padding, x = u * x_stride + j * x_dilation - x_padding;
        if (y >= 0 && y < height && x >= 0 && x < width) {
            const number tap = $tap;
            // A NaN beats all but an earlier one.
            const $integer wins = (winner == nobody) | (!(tap <= result) & (result == result));
            result = wins ? tap : result;
            winner = wins ? (int)(i * x_taps + j) : winner;
        }
    }
}
$store
$store_winner
