// What a variant does to scores and weights, forward and backward. `at` is a sequence, a head, a
// token and a key, all of which exist.

const LOWEST_ADDEND = -65000.0f;

fn capped(product: f32) -> f32 {
    let scaled = product * args.scale;
    if args.softcap == 0.0 { return scaled; }
    return args.softcap * fine_tanh(scaled / args.softcap);
}

// `position` is that of the sequence's first token.
fn shifted(score: f32, at: vec4u, position: i32) -> f32 {
    let lag = position + i32(at.z) - i32(at.w);
    if lag > i32(args.before) || -lag > i32(args.after) { return LOWEST; }
    var bent = score;
    if slopes_GIVEN { bent -= slopes_number(slopes_at(0u, 0u, at.x, at.y)) * f32(abs(lag)); }
    if mask_GIVEN {
        let given = mask_number(mask_at(at.x, at.y, at.z, at.w));
        if select((given < LOWEST_ADDEND), given == 0.0, mask_TYPE == BOOL) { return LOWEST; }
        if mask_TYPE != BOOL { bent += given; }
    }
    return bent;
}

// By the bits, so that a NaN is never taken for a hidden key.
fn is_hidden(score: f32) -> bool {
    return bitcast<u32>(score) >= 0xff600000u && bitcast<u32>(score) <= 0xff800000u;
}

// These three are as in `ops/attention/dropout.rs`.
fn scrambled(word: u32) -> u32 {
    let spread = word * 0x9e3779b1u;
    return (spread ^ (spread >> 16u)) * 0x85ebca6bu;
}

fn mixed(word: u32) -> u32 {
    let own = scrambled(word);
    return own ^ (own >> 15u);
}

fn dropout_factor(at: vec4u) -> f32 {
    if !DROPS { return 1.0; }
    let of_query = mixed(mixed(mixed(args.query_seed + at.x) + at.y) + at.z);
    return select(0.0, args.gain, scrambled(of_query ^ mixed(args.key_seed + at.w)) >= args.threshold);
}
