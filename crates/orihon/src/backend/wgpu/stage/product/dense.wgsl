// Matrices of f32, f16 or bf16, as `packing.rs` lays them out.

var<storage, read> vectors: array<vec4u>;

fn pair(word: u32) -> vec2f {
    if ELEMENT == F16 { return unpack2x16float(word); }
    return bitcast<vec2f>(vec2u(word << 16u, word & 0xffff0000u));
}

// The 32 values of one unit of a row.
fn widen(panel: u32, lane: u32, unit: u32) -> array<vec4f, 8> {
    let first = panel * (args.panel_words / 4u) + lane;
    var quads: array<vec4f, 8>;
    if ELEMENT == F32 {
        unroll q in 8 {
            quads[q] = bitcast<vec4f>(vectors[first + (unit * 8u + q) * 16u]);
        }
    } else {
        unroll v in 4 {
            let own = vectors[first + (unit * 4u + v) * 16u];
            quads[2u * v] = vec4f(pair(own.x), pair(own.y));
            quads[2u * v + 1u] = vec4f(pair(own.z), pair(own.w));
        }
    }
    return quads;
}
