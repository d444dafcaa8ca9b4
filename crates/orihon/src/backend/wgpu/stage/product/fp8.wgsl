// Matrices of FP8 codes with scales, as `packing.rs` lays them out. Both bindings are the same buffer.

var<storage, read> vectors: array<vec4u>;
var<storage, read> words: array<u32>;

// The 32 values of one unit of a row. They are rounded to bf16, as on the CPU.
fn widen(panel: u32, lane: u32, unit: u32) -> array<vec4f, 8> {
    let start = panel * args.panel_words;
    let scale = bitcast<f32>(words[start + args.scales_at + unit / args.tile_units * 16u + lane]);
    var quads: array<vec4f, 8>;
    unroll v in 2 {
        let codes = vectors[start / 4u + (unit * 2u + v) * 16u + lane];
        unroll q in 4 {
            unroll i in 4 {
                let exact = decode(FP8, codes[q] >> (8u * i)) * scale;
                quads[4u * v + q][i] = decode(BF16, encode(BF16, exact));
            }
        }
    }
    return quads;
}
