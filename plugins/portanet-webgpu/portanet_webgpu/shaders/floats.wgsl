// The parts of a float, and the functions whose results IEEE 754 defines. `real` stands for f32 or f64, and `word` for
// the unsigned integer of its size. constants.py defines the constants and the series.
//
// WGSL lets a compiler assume that no float is NaN or infinite, ignore the sign of zero, and regroup or fuse arithmetic.
// So such values are made and tested through their bits, and a rounding that matters is hidden behind `real_opaque`.

// The compiler cannot know that this adds nothing, and so knows nothing about the result.
fn real_from_bits(bits: word) -> real { return bitcast<real>(bits + word(arguments.zero)); }

fn real_opaque(x: real) -> real { return real_from_bits(bitcast<word>(x)); }

fn real_infinity() -> real { return real_from_bits(real_INFINITY); }

fn real_nan() -> real { return real_from_bits(~real_SIGN); }

fn real_magnitude(x: real) -> word { return bitcast<word>(x) & ~real_SIGN; }

fn real_is_nan(x: real) -> bool { return real_magnitude(x) > real_INFINITY; }

fn real_is_infinite(x: real) -> bool { return real_magnitude(x) == real_INFINITY; }

fn real_is_finite(x: real) -> bool { return real_magnitude(x) < real_INFINITY; }

fn real_has_sign(x: real) -> bool { return bitcast<word>(x) >= real_SIGN; }

fn real_fabs(x: real) -> real { return bitcast<real>(real_magnitude(x)); }

fn real_negative(x: real) -> real { return real_from_bits(bitcast<word>(x) ^ real_SIGN); }

fn real_copysign(size: real, sign: real) -> real {
    return bitcast<real>(real_magnitude(size) | (bitcast<word>(sign) & real_SIGN));
}

fn real_floor(x: real) -> real { return select(x, real_copysign(floor(x), x), real_is_finite(x)); }

fn real_rint(x: real) -> real { return select(x, real_copysign(round(x), x), real_is_finite(x)); }

fn real_sqrt(x: real) -> real {
    if x < 0 { return real_nan(); }
    return select(x, real_opaque(sqrt(x)), real_is_finite(x) && x > 0);
}

// A GPU multiplies by the reciprocal, which for the largest divisors would underflow.
fn real_divide(x: real, y: real) -> real {
    let scale = select(real(1), real(0.25), real_fabs(y) > real_power_of_two(real_BIAS - 2));
    return real_opaque(x * scale) / real_opaque(y * scale);
}

fn real_power_of_two(exponent: i32) -> real { return bitcast<real>(word(exponent + real_BIAS) << real_FRACTION_BITS); }

// x · 2^exponent, for an exponent of up to twice the normal range.
fn real_ldexp(x: real, exponent: i32) -> real {
    let half = exponent / 2;
    return real_opaque(x * real_power_of_two(half)) * real_power_of_two(exponent - half);
}

// A finite |x| is real_significand(x) · 2^real_last_place(x).
fn real_significand(x: real) -> u64 {
    let leading_one = word(1) << real_FRACTION_BITS;
    return u64(min(real_magnitude(x), leading_one | (real_magnitude(x) & (leading_one - 1))));
}

fn real_last_place(x: real) -> i32 {
    return max(i32(real_magnitude(x) >> real_FRACTION_BITS), 1) - real_BIAS - i32(real_FRACTION_BITS);
}

// Long division of the significands, by as many bits at a time as fit in 64.
fn real_fmod(x: real, y: real) -> real {
    if !real_is_finite(x) || real_is_nan(y) || real_magnitude(y) == 0 { return real_nan(); }
    if real_magnitude(x) < real_magnitude(y) { return x; }
    let divisor = real_significand(y);
    var rest = real_significand(x) % divisor;
    for (var left = real_last_place(x) - real_last_place(y); left > 0; left -= 63 - i32(real_FRACTION_BITS)) {
        rest = (rest << min(u32(left), 63 - real_FRACTION_BITS)) % divisor;
    }
    return real_copysign(real_ldexp(real(rest), real_last_place(y)), x);
}

fn real_hypot(x: real, y: real) -> real {
    if real_is_infinite(x) || real_is_infinite(y) { return real_infinity(); }
    let larger = bitcast<real>(max(real_magnitude(x), real_magnitude(y)));
    let ratio = real_divide(bitcast<real>(min(real_magnitude(x), real_magnitude(y))), larger);
    return select(larger, larger * sqrt(1 + ratio * ratio), larger > 0);
}
