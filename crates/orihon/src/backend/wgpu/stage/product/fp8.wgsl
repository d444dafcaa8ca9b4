// Matrices of FP8 codes with scales, as `packing.rs` lays them out. Both bindings are the same buffer.

var<storage, read> vectors: array<vec4u>;
var<storage, read> words: array<u32>;

// The codes in the upper byte of each half, over 256: they are moved into the fields of two f16.
fn widen_pair(codes: u32) -> vec2f {
    let sizes = codes & 0x7f007f00u;
    // Only the NaN carries into the top bit of the exponent.
    let nans = (sizes + 0x01000100u) & 0x80008000u;
    return unpack2x16float((codes & 0x80008000u) | ((sizes | nans) >> 1u));
}

// The 32 values of one unit of a row. They are rounded to bf16, as on the CPU.
fn widen(panel: u32, lane: u32, unit: u32) -> array<vec4f, 8> {
    let start = panel * args.panel_words;
    let scale = bitcast<f32>(words[start + args.scales_at + unit / args.tile_units * 16u + lane]);
    var quads: array<vec4f, 8>;
    unroll v in 2 {
        let codes = vectors[start / 4u + (unit * 2u + v) * 16u + lane];
        unroll q in 4 {
            let exact = vec4f(widen_pair(codes[q] << 8u), widen_pair(codes[q])).xzyw * (256.0 * scale);
            unroll i in 4 {
                quads[4u * v + q][i] = decode(BF16, encode(BF16, exact[i]));
            }
        }
    }
    return quads;
}
