// Decodes $lanes weights of the format $format: scale · level + offset. `BlockFormat` explains the layout.
// They start at weight `k` of a row of blocks, which is a multiple of their number, so they share a block and a scale.
// Where a loop over a block is unrolled, `i` is a constant, and the compiler reads each byte and each scale only once.
__attribute__((always_inline)) float$n decode_${format}_$lanes(__global const uchar *row, ulong k) {
    __global const uchar *block = row + k / $length * $size;
    const uint i = k % $length;
    $statements
}
