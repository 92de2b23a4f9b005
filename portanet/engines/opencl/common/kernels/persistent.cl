// A persistent kernel for CPU devices: one launch that runs a list of *steps*, each of which was a launch of its own.
// A driver takes some 20 µs to wake its threads for a launch, which is longer than most of a decoder's kernels run.
//
// The work-items of all the steps are numbered in order, as *tickets*. Each work-item of this kernel is a thread that
// takes the next ticket, runs it, and counts it as done. Neighbouring steps that do not depend on each other make a
// *phase*, and no ticket is taken until all those of earlier phases are done.
//
//     step      norm │   query     key   value │ attention │ ...
//     ticket     0   │  1 2 3 4    5 6    7 8  │  9 10 11  │
//     ready at   0   │     1        1      1   │     9     │
//
// It cannot deadlock, however the threads are scheduled. A thread holds no ticket while it waits, and it waits only
// while another is working. If that lasts long, as when there are more threads than cores, it leaves the rest
// to that one.
enum {
    $constants
};
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define FENCE() __atomic_thread_fence(__ATOMIC_ACQ_REL)  // OpenCL 1.2 has none that orders work-groups
#else
#define FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif
#if defined(__clang__) && defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX()
#endif
__global void *buffers[] = {$buffers};
volatile __global uint *next = (__global uint *)(table + NEXT), *done = (__global uint *)(table + DONE);
volatile __global uint *departed = (__global uint *)(table + DEPARTED);
__global const long *step = table + FIRST_STEP;

for (uint waited = 0, ticket; waited < PATIENCE && (ticket = *next) < table[TICKETS]; waited++) {
    while (ticket >= step[END]) step += step[LENGTH];
    if (*done < step[READY_AT] || atomic_cmpxchg(next, ticket, ticket + 1) != ticket) {
        RELAX();
        continue;
    }
    FENCE();
    const size_t item = ticket - step[BEGIN], x = item % step[WIDTH], y = item / step[WIDTH];
    __global const long *given = step + ARGUMENTS;
    switch (step[KERNEL]) {
        $cases
    }
    FENCE();
    atomic_inc(done);
    waited = 0;
}
if (atomic_inc(departed) == table[THREADS] - 1) *next = *done = *departed = 0;  // for the next launch
