// One operand of product.wgsl, as a matrix of `outer` by `k`: A as it is, and B transposed.
var<workgroup> ${name}_slab: array<vec4<$number>, $quads * $slab>;

fn ${name}_element(batch: index_t, outer: index_t, k: index_t, stop: index_t) -> $number {
    $locate
    if $is_inside { return $load; }
    return 0;
}

// A work-item writes whole quads, since writing one lane of a vector may write them all.
fn stage_$name(local_id: index_t, batch: index_t, first: index_t, start: index_t, stop: index_t) {
    for (var at = local_id; at < $quads * $slab; at += $group_size) {
        let quad = $quad;  // neighbouring work-items read neighbouring elements
        let k = $k;
        let outer = first + 4 * quad;
        ${name}_slab[i32(k * $quads + quad)] = vec4(
            ${name}_element(batch, outer, start + k, stop),
            ${name}_element(batch, outer + 1, start + k, stop),
            ${name}_element(batch, outer + 2, start + k, stop),
            ${name}_element(batch, outer + 3, start + k, stop),
        );
    }
}
