// Exponentials, logarithms and what is built from them. WGSL's own are too inexact, and exist only for f32.
// Each reduces its argument to a small interval, and sums a Taylor series there. floats.wgsl explains the names.

// (p, n), where e^(x + tail) = (1 + p) · 2^n. By Cody and Waite's reduction: n times the head of ln 2 is exact.
fn real_exp_parts(x: real, tail: real) -> vec2<real> {
    let bounded = clamp(x, -real(real_BIAS), real(real_BIAS));  // beyond which the result is 0 or infinite anyway
    let n = round(bounded * real_LOG2_E);
    let r = real_opaque(bounded - n * real_LN2_HEAD) + real_opaque(select(0, tail, bounded == x) - n * real_LN2_TAIL);
    return vec2(real_opaque(r + r * r * real_exp_series(r)), n);
}

// e^(x + tail) · 2^exponent
fn real_scaled_exp(x: real, tail: real, exponent: i32) -> real {
    let parts = real_exp_parts(x, tail);
    return select(real_ldexp(1 + parts.x, i32(parts.y) + exponent), x, real_is_nan(x));
}

fn real_exp(x: real) -> real { return real_scaled_exp(x, 0, 0); }

fn real_expm1(x: real) -> real {
    let parts = real_exp_parts(x, 0);
    let scale = real_ldexp(1, i32(parts.y));
    let small = real_copysign(scale * parts.x + real_opaque(scale - 1), x);
    return select(real_exp(x), small, x < real_SATURATED);
}

// (f, n), where x = (1 + f) · 2^n and 1 + f lies between √½ and √2. x is positive and finite.
fn real_log_parts(x: real) -> vec2<real> {
    let normal = bitcast<word>(real(real_significand(x)));  // even if x is subnormal
    let n = i32((normal - bitcast<word>(real_SQRT_HALF)) >> real_FRACTION_BITS);
    return vec2(real_opaque(bitcast<real>(normal - (word(n) << real_FRACTION_BITS)) - 1), real(n + real_last_place(x)));
}

// ln(1 + f) = 2 atanh(s) for s = f / (2 + f). Written as f less a correction, it loses little to the division.
fn real_log_near_one(f: real) -> real {
    let s = f / (2 + f);
    let z = s * s;
    return real_opaque(f - s * real_opaque(f - 2 * z * (1.0 / 3 + z * real_atanh_series(z))));
}

// `result`, unless x is a special case of every logarithm.
fn real_logarithm(x: real, result: real) -> real {
    if real_magnitude(x) == 0 { return real_negative(real_infinity()); }
    if real_has_sign(x) { return real_nan(); }
    return select(x, result, real_is_finite(x));
}

fn real_log(x: real) -> real {
    let parts = real_log_parts(x);
    let small = real_opaque(real_log_near_one(parts.x) + parts.y * real_LN2_TAIL);
    return real_logarithm(x, parts.y * real_LN2_HEAD + small);
}

fn real_log2(x: real) -> real {
    let parts = real_log_parts(x);
    return real_logarithm(x, parts.y + real_log_near_one(parts.x) * real_LOG2_E);
}

// The second term puts back what the rounding of 1 + x lost.
fn real_log1p(x: real) -> real {
    let sum = real_opaque(1 + x);
    let result = real_log(sum) + real_divide(x - real_opaque(sum - 1), sum);
    return real_logarithm(sum, real_copysign(result, x));
}

// A pair (head, tail) stands for their sum, at nearly twice the precision: Dekker's double-length arithmetic.
fn real_pair_sum(larger: vec2<real>, smaller: vec2<real>) -> vec2<real> {
    let head = real_opaque(larger.x + smaller.x);
    return vec2(head, real_opaque(smaller.x - real_opaque(head - larger.x)) + real_opaque(larger.y + smaller.y));
}

// The leading half of the digits, and the rest. The product of two heads is exact, with no need of a fused multiply-add.
fn real_halves(x: real) -> vec2<real> {
    let dropped = real_FRACTION_BITS / 2 + 1;
    let head = real_from_bits((bitcast<word>(x) >> dropped) << dropped);
    return vec2(head, real_opaque(x - head));
}

fn real_pair_product(x: vec2<real>, y: vec2<real>) -> vec2<real> {
    let a = real_halves(x.x);
    let b = real_halves(y.x);
    let rest = real_opaque(a.x * b.y + a.y * y.x + x.x * y.y + x.y * y.x);
    return real_pair_sum(vec2(real_opaque(a.x * b.x), 0), vec2(rest, 0));
}

// ln x as a pair, for a positive finite x.
fn real_pair_log(x: real) -> vec2<real> {
    let parts = real_log_parts(x);
    let divisor = real_pair_sum(vec2(2, 0), vec2(parts.x, 0));
    let head = real_opaque(parts.x / divisor.x);
    let back = real_pair_product(vec2(head, 0), divisor);
    let s = vec2(head, real_opaque(real_opaque(parts.x - back.x) - back.y) / divisor.x);
    let z = real_pair_product(s, s);
    let series = real_pair_sum(vec2(real_THIRD, real_THIRD_REST), vec2(z.x * real_atanh_series(z.x), 0));
    let near_one = 2 * real_pair_sum(s, real_pair_product(real_pair_product(z, s), series));
    return real_pair_sum(real_pair_product(vec2(parts.y, 0), vec2(real_LN2, real_LN2_REST)), near_one);
}

// In pairs, so that a power of ten gives a whole number.
fn real_log10(x: real) -> real {
    return real_logarithm(x, real_pair_product(real_pair_log(x), vec2(real_LOG10_E, real_LOG10_E_REST)).x);
}

fn real_pow(x: real, y: real) -> real {
    let size = real_fabs(x);
    if y == 0 || x == 1 || (size == 1 && real_is_infinite(y)) { return 1; }
    let is_whole = real_floor(y) == y;
    if real_is_nan(x) || real_is_nan(y) || (x < 0 && real_is_finite(x) && !is_whole) { return real_nan(); }
    let huge = real_power_of_two(real_BIAS / 2);  // any larger exponent gives the same, and would overflow here
    let power = real_pair_product(vec2(clamp(y, -huge, huge), 0), real_pair_log(size));
    var result = real_scaled_exp(power.x, power.y, 0);
    if size == 0 || real_is_infinite(x) { result = select(real_from_bits(0), real_infinity(), (size == 0) == (y < 0)); }
    let is_odd = is_whole && real_floor(y / 2) != y / 2;
    return select(result, real_copysign(result, x), is_odd);
}

// An estimate, and one step of Newton's method.
fn real_cbrt(x: real) -> real {
    let size = real_fabs(x);
    let root = real_exp(real_log(size) / 3);
    let result = root - real_opaque(root - size / real_opaque(root * root)) / 3;
    return select(x, real_copysign(result, x), real_is_finite(x) && size > 0);
}

fn real_sinh(x: real) -> real {
    let size = real_fabs(x);
    let grown = real_expm1(size);
    let result = select(real_scaled_exp(size, 0, -1), 0.5 * grown + 0.5 * (grown / (grown + 1)), size < real_SATURATED);
    return real_copysign(result, x);
}

fn real_cosh(x: real) -> real {
    let half = real_scaled_exp(real_fabs(x), 0, -1);
    return select(half, half + 0.25 / half, real_fabs(x) < real_SATURATED);
}

fn real_tanh(x: real) -> real {
    let grown = real_expm1(2 * real_fabs(x));
    return real_copysign(select(grown / (grown + 2), 1, real_fabs(x) > real_SATURATED), x);
}

fn real_asinh(x: real) -> real {
    let size = real_fabs(x);
    if size > real_power_of_two(real_BIAS / 4) { return real_copysign(real_log(size) + real_LN2, x); }
    return real_copysign(real_log1p(size + size * size / (1 + sqrt(1 + size * size))), x);
}

fn real_acosh(x: real) -> real {
    if x < 1 { return real_nan(); }
    if x > real_power_of_two(real_BIAS / 4) { return real_log(x) + real_LN2; }
    let above = real_opaque(x - 1);
    return real_log1p(above + real_sqrt(above * (above + 2)));
}

fn real_atanh(x: real) -> real {
    let size = real_fabs(x);
    if size >= 1 { return select(real_nan(), real_copysign(real_infinity(), x), size == 1); }
    return real_copysign(0.5 * real_log1p(2 * size / (1 - size)), x);
}

// From 1 on, erfc(x) · e^(x²) is a polynomial in 1 / x.
fn real_erf(x: real) -> real {
    let size = real_fabs(x);
    let far = min(size, real_ERF_SATURATED);
    let complement = real_exp(-far * far) * real_erfc_fit(real_ERFC_SCALE / far + real_ERFC_SHIFT);
    let result = select(1 - complement, size * real_erf_series(size * size), size < 1);
    return select(real_copysign(result, x), x, real_is_nan(x));
}
