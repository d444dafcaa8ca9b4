// Adds one partial result to the sums so far, and gives the output after the last one. A workgroup
// takes one row.

// For each row: its quads, and then the highest log-sum-exp and the weight.
var<storage, read_write> sums: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let row = flat(ids.group);
    if row >= args.rows { return; }
    let at = vec3u(row / args.heads / args.tokens, row / args.heads % args.tokens, row % args.heads);
    let quads = (args.size + 3u) / 4u;
    let first = row * (quads + 1u);
    let before = select(sums[first + quads].xy, vec2f(LOWEST, 0.0), args.is_first != 0u);
    storageBarrier();

    let own = part_log_number(part_log_row(at.x, at.y, at.z));
    let counts = (bitcast<u32>(own) & 0x7fffffffu) != 0x7f800000u;
    let peak = select(before.x, max(before.x, own), counts);
    let fading = exp(before.x - peak);
    let share = select(0.0, exp(own - peak), counts);
    let weight = before.y * fading + share;
    for (var quad = ids.thread; quad < quads; quad += THREADS) {
        var sum = sums[first + quad] * fading;
        if counts { sum += share * part_quad(part_row(at.x, at.y, at.z), quad, args.size); }
        sums[first + quad] = sum;
        if args.is_last != 0u {
            let result = sum * select(1.0 / weight, 0.0, weight == 0.0);
            output_set_quad(output_row(at.x, at.y, at.z), quad, args.size, result);
        }
    }
    if ids.thread == 0u {
        sums[first + quads] = vec4f(peak, weight, 0.0, 0.0);
        if log_sums_GIVEN && args.is_last != 0u {
            let bits = select(bitcast<u32>(peak + log(weight)), 0xff800000u, weight == 0.0);
            log_sums_set_bits(log_sums_row(at.x, at.y, at.z), bits);
        }
    }
}
