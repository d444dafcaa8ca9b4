// Reductions with subgroups, of any size from four up.

struct Ids {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
}

var<workgroup> shares: array<f32, THREADS / 4u>;

fn reduce(ids: Ids, own: f32, adds: bool) -> f32 {
    var result: f32;
    if adds { result = subgroupAdd(own); } else { result = subgroupMax(own); }
    workgroupBarrier();
    if ids.lane == 0u { shares[ids.subgroup] = result; }
    workgroupBarrier();
    result = shares[0];
    for (var other = 1u; other < ids.subgroups; other++) {
        result = select(max(result, shares[other]), result + shares[other], adds);
    }
    return result;
}
