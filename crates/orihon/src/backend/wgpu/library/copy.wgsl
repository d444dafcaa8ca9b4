// Copies the bits of blocks. A workgroup takes one slot of a block.

var<storage, read> pairs: array<vec2u>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let pair = flat(ids.group) / args.slots;
    let slot = flat(ids.group) % args.slots;
    if pair >= args.pairs { return; }
    for (var index = ids.thread; index < args.heads * args.size; index += THREADS) {
        let head = index / args.size;
        let read = source_row(pairs[pair].x, slot, head) + index % args.size;
        let word = source[read / source_PER_WORD] >> (read % source_PER_WORD * source_BITS);
        let written = result_row(pairs[pair].y, slot, head) + index % args.size;
        result_set_bits(written, word & (NONE >> (32u - source_BITS)));
    }
}
