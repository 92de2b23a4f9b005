// An inclusive scan for CPU devices. A work-item takes a share of the rows, a block at a time, and each row in chunks.
// A chunk is scanned from nothing and then combined with the `carries` of those before it, so a long sum keeps its
// digits. If the rows lie side by side, each has a lane, and a chunk of the whole block stays in the cache.
$sizes
const index_t begin = get_global_id(0) * share, end = min(begin + share, rows);
$number carries[$most_rows];

for (index_t top = begin; top < end; top += block) {
    const index_t bottom = min(top + block, end);
    for (index_t front = 0; front < length; front += chunk) {
        const index_t back = min(front + chunk, length);
        index_t row = 0;
        $each_row
    }
}
