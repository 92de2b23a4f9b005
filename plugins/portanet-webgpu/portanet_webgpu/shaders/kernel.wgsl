alias index_t = $index;

struct Arguments {
    $members
}
@group(0) @binding(0) var<uniform> arguments: Arguments;

$declarations

@compute @workgroup_size($group_size)
fn run_$name(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) item: u32,
) {
    // An axis of a dispatch is short, so the groups are numbered through a rectangle that may have a few too many.
    let ordinal = index_t(place.y) * index_t(grid.x) + index_t(place.x);
    let group = ordinal % arguments.groups_across;
    let group_y = ordinal / arguments.groups_across;
    if group_y >= arguments.groups_down { return; }
    let local_id = index_t(item);
    $scalars

    $body
}
