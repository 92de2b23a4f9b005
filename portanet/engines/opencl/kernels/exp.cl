// exp and erf for float$n, within 2 units in the last place. A CPU runtime's own are calls, around which every vector
// register is saved, and some take a lane at a time. The coefficients are minimax fits.
#define POLYNOMIAL(x, c4, c3, c2, c1, c0) \
    fma(fma(fma(fma((float$n)(c4), x, (float$n)(c3)), x, (float$n)(c2)), x, (float$n)(c1)), x, (float$n)(c0))
#define ROUNDER 0x1.8p23f  // adding this leaves the nearest integer in the low bits

__attribute__((always_inline)) float$n inline_exp$n(float$n x) {
    // x = n·ln 2 + r. The comparisons let NaN through, and what would underflow is kept from the slow subnormal path.
    const float$n capped = x > 89.0f ? (float$n)(89.0f) : x;
    const float$n inside = x < -104.0f ? (float$n)(0.0f) : capped;
    const float$n rounded = fma(inside, (float$n)(1.442695f), (float$n)(ROUNDER)), n = rounded - ROUNDER;
    const float$n r = fma(n, (float$n)(1.9046542e-9f), fma(n, (float$n)(-0.6931472f), inside));
    const float$n curve = POLYNOMIAL(r, 0.0013814602f, 0.008368716f, 0.04166839f, 0.16666521f, 0.49999994f);
    // 2ⁿ comes in two factors, since it may be no normal number itself.
    const int$n whole = as_int$n(as_uint$n(rounded) - as_uint(ROUNDER)), first = whole >> 1;
    const float$n scaled = (1.0f + fma(curve, r * r, r)) * as_float$n(as_uint$n(first + 127) << 23);
    return x < -104.0f ? (float$n)(0.0f) : scaled * as_float$n(as_uint$n(whole - first + 127) << 23);
}

__attribute__((always_inline)) float$n inline_erf$n(float$n x) {
    const float$n size = fabs(x), a = size > 4.0f ? (float$n)(4.0f) : size, square = a * a;
    const float$n bend = POLYNOMIAL(square, -0.00056314666f, 0.004917564f, -0.026711324f, 0.112801805f, -0.37612325f);
    const float$n below_one = fma(fma(bend, square, (float$n)(0.12837912f)), a, a);
    // From 1 on, it is 1 − 2ᵖ for a polynomial p.
    const float$n slope = POLYNOMIAL(a, -0.0016597045f, 0.021320293f, -0.127872f, -0.94422805f, -1.6121229f);
    const float$n p = fma(slope, a, (float$n)(-0.003854474f)), rounded = p + ROUNDER, f = p - (rounded - ROUNDER);
    const float$n rise = POLYNOMIAL(f, 0.0013264727f, 0.009671513f, 0.055507336f, 0.24022242f, 0.693147f);
    const float$n power = as_float$n(as_uint$n(fma(rise, f, (float$n)(1.0f))) + (as_uint$n(rounded) << 23));
    const float$n erf_of_size = a >= 1.0f ? 1.0f - power : below_one;
    return as_float$n(as_uint$n(erf_of_size) | (as_uint$n(x) & 0x80000000u));
}

#undef POLYNOMIAL
#undef ROUNDER
