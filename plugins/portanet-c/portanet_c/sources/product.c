// A matrix product. An item is a block of the result: multiply.c sums it, and the epilogue finishes it while it is
// still in the cache.
const index_t row_blocks = ($rows + $block_rows - 1) / $block_rows;
const index_t column_blocks = ($columns + $block_columns - 1) / $block_columns;
$number *const sums = ($number *)($workspace + thread * $scratch);

for (index_t block = begin; block < end; block++) {
    const index_t batch = block / (row_blocks * column_blocks);
    $unravel_batch
    const index_t top = block / column_blocks % row_blocks * $block_rows;
    const index_t left = block % column_blocks * $block_columns;
    const index_t height = smaller($rows - top, $block_rows), width = smaller($columns - left, $block_columns);
    multiply((struct matrix){$a}, (struct matrix){$b}, height, width, $depth, sums);

    const index_t padded_width = (width + $tile_columns - 1) / $tile_columns * $tile_columns;
    for (index_t row = top; row < top + height; row++) {
        const $number *const finished = sums + (row - top) * padded_width;
        $epilogue
    }
}
