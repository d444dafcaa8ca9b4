// Reads the tensor `$`.

fn $_number(at: u32) -> f32 {
    return decode($_TYPE, $[at / $_PER_WORD] >> (at % $_PER_WORD * $_BITS));
}

// Columns from `size` on are zero, and are not read.
fn $_quad(row: u32, quad: u32, size: u32) -> vec4f {
    let at = row + 4u * quad;
    var numbers = vec4f();
    if 4u * quad + 4u <= size && at % $_PER_WORD == 0u {
        let word = at / $_PER_WORD;
        unroll i in 4 {
            numbers[i] = decode($_TYPE, $[word + i / $_PER_WORD] >> (i % $_PER_WORD * $_BITS));
        }
    } else {
        for (var i = 0u; i < 4u && 4u * quad + i < size; i++) {
            numbers = select(numbers, vec4f($_number(at + i)), vec4u(0, 1, 2, 3) == vec4u(i));
        }
    }
    if $_TYPE == FP8 { numbers *= args.$_scale; }
    return numbers;
}
