// LU factorisation with partial pivoting of one panel, a column at a time (left-looking). The columns of the result are
// contiguous, so the loops down them take vectors.
#define COLUMN(j) ($column)
typedef $number number;
$sizes
__global long *order = $order;
number parity = 1;
for (index_t i = 0; i < rows; i++) order[i] = i;

for (index_t j = 0; j < columns; j++) {
    __global number *column = COLUMN(j);
    for (index_t i = 0; i < rows; i++) column[i] = $a_in_order;
    for (index_t k = 0; k < j; k++) {
        __global const number *multipliers = COLUMN(k);
        const number above = column[k];
        index_t i = k + 1;
        for (; i + $lanes <= rows; i += $lanes)
            vstore$lanes(vload$lanes(0, column + i) - vload$lanes(0, multipliers + i) * above, 0, column + i);
        for (; i < rows; i++) column[i] -= multipliers[i] * above;
    }

    index_t best = j;
    number largest = fabs(column[j]);
    for (index_t i = j + 1; i < rows && largest == largest; i++)
        if (!(fabs(column[i]) <= largest)) best = i, largest = fabs(column[i]);
    if (best != j) {
        for (index_t k = 0; k <= j; k++) {
            const number moved = COLUMN(k)[j];
            COLUMN(k)[j] = COLUMN(k)[best], COLUMN(k)[best] = moved;
        }
        const long origin = order[j];
        order[j] = order[best], order[best] = origin, parity = -parity;
    }
    const number pivot = column[j] == 0 ? 1 : column[j];  // under a zero pivot there are only zeros
    for (index_t i = j + 1; i < rows; i++) column[i] /= pivot;
}
$store_parity
