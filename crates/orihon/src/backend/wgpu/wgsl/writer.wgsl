// Writes the tensor `$`. Its words are atomic, since narrow numbers of other threads may share one.

fn $_set_bits(at: u32, bits: u32) {
    if $_PER_WORD == 1u {
        atomicStore(&$[at], bits);
    } else {
        let shift = at % $_PER_WORD * $_BITS;
        atomicAnd(&$[at / $_PER_WORD], ~((NONE >> (32u - $_BITS)) << shift));
        atomicOr(&$[at / $_PER_WORD], bits << shift);
    }
}

// Columns from `size` on are left alone.
fn $_set_quad(row: u32, quad: u32, size: u32, numbers: vec4f) {
    let at = row + 4u * quad;
    var stored = numbers;
    if $_TYPE == FP8 { stored /= args.$_scale; }
    var bits = vec4u();
    var words = vec4u();
    unroll i in 4 {
        bits[i] = encode($_TYPE, stored[i]);
        words[i / $_PER_WORD] |= bits[i] << (i % $_PER_WORD * $_BITS);
    }
    if 4u * quad + 4u <= size && at % $_PER_WORD == 0u {
        unroll i in 4 {
            if i < 4u / $_PER_WORD { atomicStore(&$[at / $_PER_WORD + i], words[i]); }
        }
    } else {
        for (var i = 0u; i < 4u && 4u * quad + i < size; i++) {
            $_set_bits(at + i, bits[i]);
        }
    }
}
