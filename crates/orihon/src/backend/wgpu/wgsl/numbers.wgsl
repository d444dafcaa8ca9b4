// The types of number. Narrowing is done by hand, since `pack2x16float` may round towards zero.

const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;
const FP8 = 3u;
const BOOL = 4u;

// From the lowest bits.
fn decode(kind: u32, bits: u32) -> f32 {
    switch kind {
        case F16: { return unpack2x16float(bits).x; }
        case BF16: { return bitcast<f32>(bits << 16u); }
        case FP8: {
            let code = bits & 0x7fu;
            let normal = select((code << 20u) + (120u << 23u), 0x7fc00000u, code == 0x7fu);
            let size = select(normal, bitcast<u32>(f32(code) / 512.0), code < 8u);
            return bitcast<f32>(size | ((bits & 0x80u) << 24u));
        }
        case BOOL: { return f32((bits & 0xffu) != 0u); }
        default: { return bitcast<f32>(bits); }
    }
}

// Drops the lowest `count` bits, to the nearest and ties to even.
fn shortened(bits: u32, count: u32) -> u32 {
    return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn encode(kind: u32, value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    let is_nan = size > 0x7f800000u;
    switch kind {
        case F16: {
            let normal = min(shortened(size - (112u << 23u), 13u), 0x7c00u);
            let code = select(normal, u32(round(abs(value) * 16777216.0)), size < (113u << 23u));
            return select(code | ((bits >> 31u) << 15u), 0x7fffu, is_nan);
        }
        case BF16: { return select(shortened(bits, 16u), 0x7fffu, is_nan); }
        case FP8: {
            let normal = min(shortened(size - (120u << 23u), 20u), 0x7eu);
            let code = select(normal, u32(round(abs(value) * 512.0)), size < (121u << 23u));
            return select(code | ((bits >> 31u) << 7u), 0x7fu, is_nan);
        }
        default: { return bits; }
    }
}
