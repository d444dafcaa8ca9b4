// Widens a row of a table, if this sheet has it.

var<storage, read> step_words: array<u32>;
var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let wanted = min(step_words[args.lookups_at + ids.group.x * args.stride], args.last_row);
    let row = wanted - args.first_row;
    if row >= args.height { return; }
    for (var unit = ids.thread; unit < args.units; unit += THREADS) {
        let numbers = widen(row / 16u, row % 16u, unit);
        unroll q in 8 {
            if unit * 8u + q < args.quads {
                let at = ids.group.x * args.output_stride + unit * 8u + q;
                output[at] = select(vec4f(), output[at], args.adds != 0u) + args.scale * numbers[q];
            }
        }
    }
}
