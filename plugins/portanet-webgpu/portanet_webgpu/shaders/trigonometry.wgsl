// Circular functions, right for angles of any size. floats.wgsl explains the names.

// (r, q), where |x| = r + q · π/2 modulo 2π, and |r| ≤ π/4. By Payne and Hanek's reduction: the bits of 2/π before a
// window only add whole turns to |x| · 2/π, and those after it are too small to matter. The product is in 32-bit limbs,
// from the lowest up, and the top two bits of the last are the quadrant.
fn real_reduce_angle(x: real) -> vec2<real> {
    if !real_is_finite(x) { return vec2(real_nan(), 0); }
    if real_fabs(x) <= real_PI / 4 { return vec2(real_fabs(x), 0); }
    let significand = real_significand(x);
    let first_bit = u32(real_last_place(x) - 2 + real_ZEROS_BEFORE_TWO_OVER_PI);
    var carry = 0lu;
    var limb = 0u;
    var from_below = real(0);  // the limbs so far as a fraction, and their complement
    var from_above = real(0);
    for (var at = real_LIMBS; at > 0; at--) {
        from_below = (from_below + real(limb)) * 0x1p-32;
        from_above = (from_above + real(~limb)) * 0x1p-32;
        let pair = real_TWO_OVER_PI[first_bit / 32 + at - 1];
        let window = (pair << (first_bit % 32)) >> 32u;
        let low = (significand & 0xfffffffflu) * window + (carry & 0xfffffffflu);
        limb = u32(low);
        carry = (significand >> 32u) * window + (carry >> 32u) + (low >> 32u);
    }
    let rounds_up = (limb >> 29u) & 1u;
    let to_next = real(~limb & 0x3fffffffu) + from_above;
    let fraction = select(real(limb & 0x3fffffffu) + from_below, -to_next, rounds_up == 1);
    return vec2(fraction * (real_PI * 0x1p-31), real((limb >> 30u) + rounds_up));
}

fn real_sine_in_quadrant(r: real, quadrant: i32) -> real {
    let z = r * r;
    let result = select(r + r * z * real_sin_series(z), 1 + z * real_cos_series(z), (quadrant & 1) == 1);
    return select(result, real_negative(result), (quadrant & 2) == 2);
}

fn real_sin(x: real) -> real {
    let angle = real_reduce_angle(x);
    let result = real_sine_in_quadrant(angle.x, i32(angle.y));
    return select(result, real_negative(result), real_has_sign(x));
}

fn real_cos(x: real) -> real {
    let angle = real_reduce_angle(x);
    return real_sine_in_quadrant(angle.x, i32(angle.y) + 1);
}

fn real_tan(x: real) -> real {
    let angle = real_reduce_angle(x);
    let result = real_sine_in_quadrant(angle.x, i32(angle.y)) / real_sine_in_quadrant(angle.x, i32(angle.y) + 1);
    return select(result, real_negative(result), real_has_sign(x));
}

// The angle is found in the first octant, from 0 or from π/4, and then reflected.
fn real_atan2(y: real, x: real) -> real {
    if real_is_nan(x) || real_is_nan(y) { return real_nan(); }
    let smaller = bitcast<real>(min(real_magnitude(x), real_magnitude(y)));
    let larger = bitcast<real>(max(real_magnitude(x), real_magnitude(y)));
    var slope = real_divide(smaller, larger);
    if smaller == 0 || real_is_infinite(larger) { slope = select(real(0), real(1), real_is_infinite(smaller)); }
    let is_steep = slope > 2 * real_SQRT_HALF - 1;  // tan(π/8)
    let t = select(slope, (slope - 1) / (slope + 1), is_steep);
    var angle = real_opaque(t + t * (t * t) * real_atan_series(t * t));
    if is_steep { angle = real_opaque(real_PI / 4 + angle); }
    if real_magnitude(y) > real_magnitude(x) { angle = real_opaque(real_PI / 2 - angle); }
    if real_has_sign(x) { angle = real_PI - angle; }
    return real_copysign(angle, y);
}

fn real_atan(x: real) -> real { return real_atan2(x, 1); }

fn real_asin(x: real) -> real { return real_atan2(x, real_sqrt(real_opaque(1 - x) * real_opaque(1 + x))); }

fn real_acos(x: real) -> real { return real_atan2(real_sqrt(real_opaque(1 - x) * real_opaque(1 + x)), x); }
