// pow for float$n, as 2^(y · log2 x), within 4 units in the last place. The logarithm and the product are each kept as
// the sum of two floats. Lanes whose base is not a positive normal number, or whose result is near the ends of the
// range, take the driver's function, which is several times slower.
__attribute__((always_inline)) float$n inline_pow$n(float$n x, float$n y) {
    // x = 2ᵉ · m with m in [√½, √2), and log2 m = 2 / ln 2 · atanh s for s = (m − 1) / (m + 1).
    const int$n e = as_int$n(as_uint$n(x) - 0x3F3504F3u) >> 23;
    const float$n f = as_float$n(as_uint$n(x) - (as_uint$n(e) << 23)) - 1.0f;
    const float$n inverse = 1.0f / (f + 2.0f), s = f * inverse;
    const float$n s_low = fma(-s, f, fma(s, (float$n)(-2.0f), f)) * inverse, z = s * s;
    const float$n series = (((0.26230818f * z + 0.3205989f) * z + 0.41219858f) * z + 0.57707802f) * z + 0.96179669f;
    const float$n lead = 2.88539f * s, whole = convert_float$n(e), high = whole + lead;
    const float$n tail = s * (3.8519259e-8f + z * series) + 2.88539f * (s_low + s_low * z);
    const float$n low = (whole - high + lead) + (fma((float$n)(2.88539f), s, -lead) + tail);

    const float$n power = y * high, power_low = fma(y, low, fma(y, high, -power)), n = rint(power + power_low);
    const float$n scale = as_float$n(as_uint$n(n + (0x1.8p23f + 127)) << 23);
    const float$n result = y == 1.0f ? x : inline_exp$n((power - n + power_low) * 0.6931472f) * scale;
    const int$n is_usual = (x >= FLT_MIN) & (x <= FLT_MAX) & (fabs(n) < 126.0f);
    if (all(is_usual ? (int$n)(-1) : (int$n)(0))) return result;
    return is_usual ? result : pow(x, y);
}
