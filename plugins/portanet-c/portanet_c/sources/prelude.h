// What every library of this engine starts with.

typedef __INT8_TYPE__ int8;
typedef __INT16_TYPE__ int16;
typedef __INT32_TYPE__ int32;
typedef __INT64_TYPE__ int64;
typedef __UINT8_TYPE__ uint8;
typedef __UINT16_TYPE__ uint16;
typedef __UINT32_TYPE__ uint32;
typedef __UINT64_TYPE__ uint64;
typedef float float32;
typedef double float64;
typedef int64 index_t;

#define INLINE static inline __attribute__((always_inline))

INLINE index_t smaller(index_t a, index_t b) { return a < b ? a : b; }

// Half precision is converted without branches, so that loops over it become vectors on any processor.
union word { float32 number; uint32 bits; };
INLINE uint32 bits_of(float32 number) { return (union word){.number = number}.bits; }
INLINE float32 number_of(uint32 bits) { return (union word){.bits = bits}.number; }

INLINE float32 from_bfloat16(uint16 half) { return number_of((uint32)half << 16); }

INLINE uint16 to_bfloat16(float32 number) {
    const uint32 bits = bits_of(number);
    return (number == number ? bits + 0x7fff + (bits >> 16 & 1) : bits | 1 << 22) >> 16;
}

enum { EXPONENT_GAP = (127 - 15) << 23 };  // between the biases of float32 and float16

INLINE float32 from_float16(uint16 half) {
    const int32 size = half & 0x7fff;
    const uint32 normal = (size << 13) + (size < 0x7c00 ? EXPONENT_GAP : 2 * EXPONENT_GAP);
    return number_of((size < 0x400 ? bits_of(size * 0x1p-24f) : normal) | (uint32)(half & 0x8000) << 16);
}

INLINE uint16 to_float16(float32 number) {
    const float32 size = __builtin_fabsf(number);
    const uint32 normal = (bits_of(size) - EXPONENT_GAP + 0xfff + (bits_of(size) >> 13 & 1)) >> 13;
    const uint32 subnormal = bits_of(size + 0.5f) - bits_of(0.5f);  // beside 0.5, floats are as far apart as these
    const uint32 beyond = size == size ? 0x7c00 : 0x7e00;
    return (size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond) | (bits_of(number) >> 16 & 0x8000);
}

INLINE void report_fault(int64 *fault_word, int64 code, int64 value) {
    if (__sync_bool_compare_and_swap(fault_word, 0, code)) fault_word[1] = value;
}

// Sums one block of a matrix product: see multiply.c.
struct matrix { const void *first; index_t outer_stride, depth_stride; };
typedef void multiplier(struct matrix a, struct matrix b, index_t rows, index_t columns, index_t depth, void *scratch);
