// Spreads a kernel over the cores. It is built once, so that no kernel has to be built with OpenMP.

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_max_threads(void) { return 1; }
static int omp_get_thread_num(void) { return 0; }
#endif

typedef void kernel(const void *arguments, index_t begin, index_t end, index_t thread);

static int is_forked;

int most_threads(void) { return omp_get_max_threads(); }

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
void note_fork(void) { is_forked = 1; }

struct launch { kernel *run; index_t items, share, threads; };  // the kernel's arguments follow

void launch(const struct launch *given) {
    const index_t items = given->items, share = given->share;
    if (items <= share || given->threads == 1 || is_forked) {
        given->run(given + 1, 0, items, 0);
        return;
    }
    #pragma omp parallel for schedule(dynamic) num_threads(given->threads)
    for (index_t begin = 0; begin < items; begin += share)
        given->run(given + 1, begin, smaller(begin + share, items), omp_get_thread_num());
}
