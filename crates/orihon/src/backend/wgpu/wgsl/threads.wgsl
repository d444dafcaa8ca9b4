// Reductions without subgroups. `THREADS` is a power of two.

struct Ids {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
}

var<workgroup> shares: array<f32, THREADS>;

fn reduce(ids: Ids, own: f32, adds: bool) -> f32 {
    workgroupBarrier();
    shares[ids.thread] = own;
    for (var gap = THREADS / 2u; gap > 0u; gap /= 2u) {
        workgroupBarrier();
        if ids.thread < gap {
            let a = shares[ids.thread];
            let b = shares[ids.thread + gap];
            shares[ids.thread] = select(max(a, b), a + b, adds);
        }
    }
    workgroupBarrier();
    return shares[0];
}
