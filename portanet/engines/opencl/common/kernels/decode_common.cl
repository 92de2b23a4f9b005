// What the functions of decode.cl share. LOOK_UP reads a float16 table at the low four bits of each code, and
// BY_MASK chooses for lane i by bit i. Each builtin is one instruction, where PoCL's `shuffle` goes through
// memory and its `vload_half` takes seventeen.
#if defined(__clang__) && defined(__AVX512F__)
#define LOOK_UP(table, codes) __builtin_ia32_permvarsf512(table, as_int16(codes))
#define BY_MASK(bits, chosen, otherwise) __builtin_ia32_selectps_512(bits, chosen, otherwise)
#else
#define LOOK_UP(table, codes) shuffle(table, codes)
#define BY_MASK(bits, chosen, otherwise) \
    (((int16)(bits) >> (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) & 1) != 0 ? chosen : otherwise)
#endif
#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
#define HALF_AT(address) __builtin_load_halff((__global const half *)(address))
#else
#define HALF_AT(address) vload_half(0, (__global const half *)(address))
#endif
