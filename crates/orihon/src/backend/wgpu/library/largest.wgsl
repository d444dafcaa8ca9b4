// The highest magnitude among a tensor's finite numbers. A workgroup takes one row.

// Its bits, which are in the same order as the magnitudes.
var<storage, read_write> largest: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let row = flat(ids.group);
    if row >= args.rows { return; }
    let start =
        sample_row(row / args.heads / args.tokens, row / args.heads % args.tokens, row % args.heads);
    var own = 0.0;
    for (var quad = ids.thread; 4u * quad < args.size; quad += THREADS) {
        let numbers = sample_quad(start, quad, args.size);
        unroll i in 4 {
            if is_finite(numbers[i]) { own = max(own, abs(numbers[i])); }
        }
    }
    atomicMax(&largest, bitcast<u32>(own));
}
