// Matrices in any block format, as `packing.rs` lays them out. Both bindings are the same buffer.

var<storage, read> vectors: array<vec4u>;
var<storage, read> words: array<u32>;

const EACH_BYTE = 0x01010101u;
const HAS_OFFSET = SCALE_BYTES == 4u;

// Entry `index` of a part whose entries have this many `bytes`, in the lowest bits.
fn entry(start: u32, index: u32, bytes: u32) -> u32 {
    return words[start + index * bytes / 4u] >> (index * bytes % 4u * 8u);
}

fn signed_byte(word: u32, byte: u32) -> f32 {
    return f32(bitcast<i32>(word << (24u - 8u * byte)) >> 24u);
}

fn table_level(code: u32) -> f32 {
    let half = select(vec2u(LEVELS_0, LEVELS_1), vec2u(LEVELS_2, LEVELS_3), code >= 8u);
    return signed_byte(select(half.x, half.y, (code & 4u) != 0u), code & 3u);
}

// Four codes, a byte each. `line` is what multiplies a level, and what is added.
fn values(bytes: u32, line: vec2f) -> vec4f {
    let codes = (vec4u(bytes) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(0xffu);
    if HAS_TABLE {
        let levels = vec4f(
            table_level(codes.x), table_level(codes.y), table_level(codes.z), table_level(codes.w),
        );
        return levels * line.x;
    }
    return vec4f(codes) * line.x + (line.y - f32(ZERO_CODE) * line.x);
}

// The 32 values of one unit of a row.
fn widen(panel: u32, lane: u32, unit: u32) -> array<vec4f, 8> {
    let start = panel * args.panel_words;
    var codes = array<u32, 9>();
    unroll v in UNIT_VECTORS {
        let own = vectors[start / 4u + (unit * UNIT_VECTORS + v) * 16u + lane];
        unroll i in 4 {
            codes[4u * v + i] = own[i];
        }
    }
    unroll w in UNIT_WORDS {
        let at = start + args.words_at + (unit * UNIT_WORDS + w) * 16u + lane;
        codes[4u * UNIT_VECTORS + w] = words[at];
    }
    let scales = entry(start + args.scales_at, unit / BLOCK_UNITS * 16u + lane, SCALE_BYTES);
    var block = unpack2x16float(scales);
    if SCALE_IS_BF16 { block.x = decode(BF16, scales); }
    if !HAS_OFFSET { block.y = 0.0; }
    var factors = EACH_BYTE;
    if FACTOR_BYTES > 0u { factors = entry(start + args.factors_at, unit * 16u + lane, FACTOR_BYTES); }

    var quads: array<vec4f, 8>;
    unroll q in 8 {
        const byte = 4u * q / GROUP * SCALE_BYTES / 2u;
        let line = block * vec2f(signed_byte(factors, byte), signed_byte(factors, byte + 1u));
        let low = codes[q * LOW_BITS / 8u] >> (q * LOW_BITS % 8u);
        let high = codes[LOW_BITS + q * HIGH_BITS / 8u] >> (q * HIGH_BITS % 8u);
        let bytes = (low & (((1u << LOW_BITS) - 1u) * EACH_BYTE))
            | ((high & (((1u << HIGH_BITS) - 1u) * EACH_BYTE)) << LOW_BITS);
        quads[q] = values(bytes, line);
    }
    return quads;
}
