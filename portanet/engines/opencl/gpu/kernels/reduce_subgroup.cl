// A butterfly reduction by subgroup shuffles. Both of a pair put the lower one's total first, so they get the same bits
// even from two NaNs or two zeros. Only a team that is larger than a subgroup needs local memory.
{
    enum {
        $constants
    };
    #pragma unroll
    for (int mask = MEMBER_STRIDE; mask < TEAM * MEMBER_STRIDE && mask < SUBGROUP; mask *= 2) {
        const $number theirs = $shuffled;
        const $number left = local_id & mask ? theirs : $total, right = local_id & mask ? $total : theirs;
        $total = $combine;
    }
    if (TEAM * MEMBER_STRIDE > SUBGROUP) {
        enum { APART = MEMBER_STRIDE > SUBGROUP ? MEMBER_STRIDE : SUBGROUP };
        partials[local_id] = $total;
        barrier(CLK_LOCAL_MEM_FENCE);
        $total = partials[local_id - member * MEMBER_STRIDE];
        for (int distance = APART; distance < TEAM * MEMBER_STRIDE; distance += APART) {
            const $number left = $total, right = partials[local_id - member * MEMBER_STRIDE + distance];
            $total = $combine;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
