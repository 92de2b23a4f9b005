#if defined(__clang__) && defined(__x86_64__)
// A load whose mask is all off does not bring its page in, and is 30 times slower on a page that is not in. So one
// plain load maps the kernel's constants, which a select that is never taken would otherwise be alone in reading.
(void)*(volatile __constant char *)"";
#endif
