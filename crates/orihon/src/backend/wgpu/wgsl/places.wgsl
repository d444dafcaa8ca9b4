// Where the numbers of the tensor `$` lie. A place counts numbers, and a quad is four columns.

const $_PER_WORD = 32u / $_BITS;

fn $_row(a: u32, b: u32, c: u32) -> u32 {
    return args.$_start + a * args.$_a + b * args.$_b + c * args.$_c;
}

fn $_at(a: u32, b: u32, c: u32, d: u32) -> u32 {
    return $_row(a, b, c) + d * args.$_d;
}
