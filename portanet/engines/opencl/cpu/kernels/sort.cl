// Sorting and top-k for CPU devices. A work-item takes a share of the rows, one at a time.
//
// It collects a row's entries until it holds `capacity`, sorts them, and keeps the first `count`. From then on, only an
// element that would come before the last of those is collected, so a top-k soon passes over nearly all. A full sort
// has room for the whole row. Few entries are sorted by insertion, and more by a radix sort, from the least significant
// digit up. Both are stable.
#define KEY(bits) (($key) ^ (word)flip)
typedef $word word;
typedef ${word}2 entry;  // a key that is ordered as its element is, and the element's position
enum {
    $constants
    WIDEST_DIGIT = 9,  // bits: the runs that a pass writes to must all stay in the cache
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
            if (!takes_all && position + RUN <= length) {
                const $word$n bits = convert_$word$n($load_run);
                if (!any(KEY(bits) < threshold)) { position += RUN; continue; }
            }
            for (const index_t stop = min(position + RUN, length); position < stop && held < capacity; position++) {
                const word bits = $load, key = KEY(bits);
                entries[held] = (entry)(key, (word)position);
                held += takes_all | (key < threshold);  // a branch would often be mispredicted
            }
        }

        for (index_t at = 1; held <= FEW && at < held; at++) {
            const entry moved = entries[at];
            index_t place = at;
            for (; place > 0 && entries[place - 1].x > moved.x; place--) entries[place] = entries[place - 1];
            entries[place] = moved;
        }
        if (held > FEW) {
            // Only the bits in which the keys differ are sorted, in digits of equal width.
            word least = entries[0].x, most = least, differing = 0;
            for (index_t at = 0; at < held; at++) {
                const word key = entries[at].x;
                least = min(least, key), most = max(most, key), differing |= key ^ entries[0].x;
            }
            const int low = popcount(~differing & (differing - 1)), high = 8 * sizeof(word) - clz(most - least);
            const int passes = max((high - low + WIDEST_DIGIT - 1) / WIDEST_DIGIT, 1), width = (high - low + passes - 1) / passes;
            for (int shift = low; shift < high; shift += width) {
                #define DIGIT(at) ((entries[at].x - least) >> shift & ((1 << width) - 1))
                word starts[1 << WIDEST_DIGIT], total = 0;
                for (int digit = 0; digit < 1 << width; digit++) starts[digit] = 0;
                for (index_t at = 0; at < held; at++) starts[DIGIT(at)]++;
                for (int digit = 0; digit < 1 << width; digit++) total += starts[digit], starts[digit] = total - starts[digit];
                for (index_t at = 0; at < held; at++) spare[starts[DIGIT(at)]++] = entries[at];
                __global entry *sorted = spare;
                spare = entries, entries = sorted;
            }
        }
        held = min(held, count);
    }
    for (index_t rank = 0; rank < count; rank++) {
        const entry found = entries[rank];
        const word key = found.x ^ (word)flip;
        $put
    }
}
