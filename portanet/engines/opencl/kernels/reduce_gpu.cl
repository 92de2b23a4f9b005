// Reduction for GPUs. A team of TEAM work-items shares each result, and a work-group holds TEAMS teams.
//
// Each member combines every TEAM-th term of its part of the reduced axes, and the team then folds its totals in half
// in local memory until one is left. Neighbouring work-items are team-mates if the terms lie side by side in memory, and
// belong to neighbouring teams if the results do. Either way their reads coalesce.
typedef $number number;
enum {
    $constants
};
__local number totals[TEAMS * TEAM];

const int me = get_local_id(0);
const int member = TERMS_ADJOIN ? me % TEAM : me / TEAMS;
const int team = TERMS_ADJOIN ? me / TEAM : me % TEAMS;
const index_t result = (index_t)get_group_id(0) * TEAMS + team;
const index_t part = get_global_id(1);
const bool has_result = result < $results;
$unravel_result

number total = $identity;
const index_t end = has_result ? min((part + 1) * $span, (index_t)$terms) : 0;
for (index_t term = part * $span + member; term < end; term += TEAM) {
    $accumulate
}

totals[me] = total;
barrier(CLK_LOCAL_MEM_FENCE);
for (int distance = TEAM / 2; distance > 0; distance /= 2) {
    if (member < distance) {
        const number own = totals[me], other = totals[me + distance * (TERMS_ADJOIN ? 1 : TEAMS)];
        totals[me] = $combine;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

if (has_result && member == 0) {
    $epilogue
}
