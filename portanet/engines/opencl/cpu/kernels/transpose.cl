// Transposes LANES vectors in registers: log2(LANES) rounds of de-interleaving, even lanes first and odd lanes second.
#define UNROLL _Pragma("unroll")
#define TRANSPOSE(square)                                                                 \
    UNROLL for (int round = 1; round < LANES; round *= 2) {                               \
        vector shuffled[LANES];                                                           \
        UNROLL for (int i = 0; i < LANES / 2; i++) {                                      \
            shuffled[i] = (vector)(square[2 * i].even, square[2 * i + 1].even);           \
            shuffled[i + LANES / 2] = (vector)(square[2 * i].odd, square[2 * i + 1].odd); \
        }                                                                                 \
        UNROLL for (int i = 0; i < LANES; i++) square[i] = shuffled[i];                   \
    }
// Leaves in lane i of square[0] the sum of the lanes of square[i]. Adding at each round halves the next one's work.
#define ADD_UP_EACH(square)                                                                \
    UNROLL for (int count = LANES / 2; count > 0; count /= 2)                              \
        UNROLL for (int i = 0; i < LANES / 2; i++) if (i < count)                          \
            square[i] = (vector)(square[2 * i].even, square[2 * i + 1].even)               \
                      + (vector)(square[2 * i].odd, square[2 * i + 1].odd)
