// Integers, and half precision. WGSL's own packing of halves leaves the rounding and the overflow open.

fn u32_number(bits: u32) -> u32 { return bits; }

fn i32_number(bits: u32) -> i32 { return bitcast<i32>(bits); }

fn u64_number(bits: u64) -> u64 { return bits; }

fn i64_number(bits: u64) -> i64 { return bitcast<i64>(bits); }

// Mesa 22 gets the comparison of a constant with a widened integer wrong, so a zero that it cannot know is added.
fn i32_widened(x: i32) -> i64 { return i64(x) + i64(arguments.zero); }

fn u32_widened(x: u32) -> u64 { return u64(x) + u64(arguments.zero); }

// bits / 2^shift, to the nearest integer, and at a tie to the even one.
fn rounded_shift(bits: u32, shift: u32) -> u32 {
    return (bits + (1u << (shift - 1u)) - 1u + ((bits >> shift) & 1u)) >> shift;
}

fn from_bfloat16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn to_bfloat16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(rounded_shift(bits, 16u), (bits >> 16u) | 0x40u, f32_is_nan(x));
}

fn from_float16(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let rebiased = (size << 13u) + (select(127u - 15u, 255u - 31u, size >= 0x7c00u) << 23u);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(rebiased, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn to_float16(x: f32) -> u32 {
    let size = bitcast<u32>(x) & 0x7fffffffu;
    let exponent = size >> 23u;
    let normal = min(rounded_shift(size - ((127u - 15u) << 23u), 13u), 0x7c00u);
    let subnormal = rounded_shift((size & 0x7fffffu) | 0x800000u, clamp(126u - exponent, 14u, 25u));
    let finite = select(normal, subnormal, exponent <= 127u - 15u);
    return select(finite, 0x7e00u, f32_is_nan(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}
