// Declares one operand for the macros of tiles.cl, with the registers that its next slab is fetched into.
enum {
    $constants
};
typedef $bits ${x}_bits;
typedef $vector ${x}_vector;
$reads
const bool ${x}_is_fetched = ${x}_LOADS > 0 && (${x}_VECTOR == 1 || $is_aligned);
${x}_bits ${x}_vectors[${x}_LOADS + !${x}_LOADS];
index_t ${x}_first_outer, ${x}_first_k;
#define ${x}_HAS(outer, k) ($has)
#define ${x}_READ(outer, k) $read
#define ${x}_READ_ALIGNED(outer, k) $read_aligned
#define ${x}_CONVERT(bits) $convert
#define ${x}_SCATTER(vector, place, apart) $spread
