// Sorting and top-k for CPU devices. A work-item takes a share of the rows, one at a time.
//
// It collects a row's entries until it holds `capacity`, sorts them, and keeps the first `count`. From then on, only an
// element that would come before the last of those is collected, so a top-k soon passes over nearly all. A full sort
// has room for the whole row. Few entries are sorted by insertion, and more by a radix sort, from the least significant
// byte up. Both are stable.
#define BITS(position) ($load)
#define KEY(bits) ((word)($key) ^ (word)flip)
typedef $word word;
typedef ${word}2 entry;  // a key that is ordered as its element is, and the element's position
enum {
    $constants
};
$sizes
const index_t begin = get_global_id(0) * share, end = min(begin + share, rows);
__global entry *entries = (__global entry *)$workspace + get_global_id(0) * 2 * capacity, *spare = entries + capacity;

for (index_t row = begin; row < end; row++) {
    $unravel_row
    index_t held = 0;
    for (index_t position = 0; position < length;) {
        const bool takes_all = held == 0;
        const word threshold = takes_all ? 0 : entries[held - 1].x;
        while (position < length && held < capacity) {
            if (!takes_all && position + RUN <= length) {  // a loop that compilers vectorise
                word least = threshold;
                for (int i = 0; i < RUN; i++) { const word bits = BITS((position + i)); least = min(least, KEY(bits)); }
                if (least == threshold) { position += RUN; continue; }
            }
            for (const index_t stop = min(position + RUN, length); position < stop && held < capacity; position++) {
                const word bits = BITS(position), key = KEY(bits);
                if (takes_all || key < threshold) entries[held++] = (entry)(key, (word)position);
            }
        }

        for (index_t at = 1; held <= FEW && at < held; at++) {
            const entry moved = entries[at];
            index_t place = at;
            for (; place > 0 && entries[place - 1].x > moved.x; place--) entries[place] = entries[place - 1];
            entries[place] = moved;
        }
        word ones = 0, zeros = 0;  // the bits that are so in some key
        for (index_t at = 0; held > FEW && at < held; at++) ones |= entries[at].x, zeros |= ~entries[at].x;
        for (int shift = 0; shift < 8 * sizeof(word); shift += 8) {
            if (((ones & zeros) >> shift & 255) == 0) continue;  // all the keys have the same byte there
            word starts[256] = {0}, total = 0;
            for (index_t at = 0; at < held; at++) starts[entries[at].x >> shift & 255]++;
            for (int digit = 0; digit < 256; digit++) total += starts[digit], starts[digit] = total - starts[digit];
            for (index_t at = 0; at < held; at++) spare[starts[entries[at].x >> shift & 255]++] = entries[at];
            __global entry *sorted = spare;
            spare = entries, entries = sorted;
        }
        held = min(held, count);
    }
    for (index_t rank = 0; rank < count; rank++) {
        const entry found = entries[rank];
        $put
    }
}
