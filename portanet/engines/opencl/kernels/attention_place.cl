// The rows that this work-item owns, as a member of `group`, in the head numbered `batch`.
const index_t group_start = group * MEMBERS * OWNED;
// At a ragged edge the rows are moved back to fit, and those before `start` are not stored.
const index_t start = group_start + member * OWNED;
const index_t own = min(start, owns - OWNED);

// An owned row stands level with the other side's row whose number is greater by `shift`.
const index_t shift = $shift;
// Under a causal mask, whole tiles are hidden from the group, and are not read.
const index_t begin = CAUSAL && OWNS_KEYS ? max(min(group_start, owns - OWNED) + shift, (index_t)0) : 0;
const index_t end = CAUSAL && !OWNS_KEYS ? min(min(group_start + MEMBERS * OWNED, owns) + shift, others) : others;
