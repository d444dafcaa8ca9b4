// What every shader has. WGSL has no literal for infinity, so `LOWEST` stands in for it.

const NONE = 0xffffffffu;
const LOWEST = -3.0e38f;
const GRID_WIDTH = 32768u;

fn flat(group: vec3u) -> u32 {
    return group.x + group.y * GRID_WIDTH;
}

// By the bits, since a compiler may assume that no comparison meets a NaN.
fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7f800000u) != 0x7f800000u;
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(-x));
}

// The built-in one is coarse on some GPUs, and overflows on others.
fn fine_tanh(x: f32) -> f32 {
    let rest = exp(-2.0 * abs(x));
    let size = (1.0 - rest) / (1.0 + rest);
    return select(size, -size, x < 0.0);
}

fn lane_sum(quad: vec4f) -> f32 {
    return (quad.x + quad.y) + (quad.z + quad.w);
}

// Over the workgroup, all of whose threads have to call these.
fn total(ids: Ids, own: f32) -> f32 {
    return reduce(ids, own, true);
}

fn highest(ids: Ids, own: f32) -> f32 {
    return reduce(ids, own, false);
}

// A value, and an index below 2^24.
struct Best {
    value: f32,
    index: u32,
}

// The lowest index wins among equals. If none is equal, as with NaN, it is `otherwise`.
fn best_of(ids: Ids, own: Best, otherwise: u32) -> Best {
    let value = highest(ids, own.value);
    let index = select(otherwise, min(own.index, otherwise), own.value == value);
    return Best(value, u32(-highest(ids, -f32(index))));
}

// An RMS or layer norm is `(x - mean) * factor`, before its weights.
fn norm_factor(ids: Ids, squares: f32, count: u32, epsilon: f32) -> f32 {
    return 1.0 / sqrt(total(ids, squares) / f32(count) + epsilon);
}
