// The language's own prefetch() does nothing on most CPU runtimes. Clang's works where it compiles for the processor,
// and in Intel's CPU runtime, but crashes a compiler that goes through SPIR-V.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__) || defined(cl_intel_vec_len_hint))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address) prefetch((__global const uchar *)(address), 1)
#endif
