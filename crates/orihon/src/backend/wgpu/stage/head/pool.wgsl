// Makes one vector of an entry's rows. A thread takes one column.

var<storage, read> input: array<f32>;
var<storage, read> step_words: array<u32>;
var<storage, read_write> results: array<f32>;

const FIRST = 0u;
const LAST = 1u;
const MEAN = 2u;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let column = ids.group.y * THREADS + ids.thread;
    if column >= args.width { return; }
    let entry = args.entries_at + ids.group.x * args.entry_words;
    let rows = step_words[entry + 1u];
    let first = step_words[entry] + select(0u, rows - 1u, args.pooling == LAST);
    let count = select(rows, 1u, args.pooling == FIRST || args.pooling == LAST);
    var pooled = input[first * args.stride + column];
    for (var row = first + 1u; row < first + count; row++) {
        let own = input[row * args.stride + column];
        // Not `max`, which would hide a NaN.
        let higher = select(pooled, own, own > pooled || !is_finite(own));
        pooled = select(higher, pooled + own, args.pooling == MEAN);
    }
    results[ids.group.x * args.width + column] = pooled / f32(select(1u, count, args.pooling == MEAN));
}
