// Converts rows between tokens and their slots of a cache. A workgroup takes one head of a token.

var<storage, read> slots: array<u32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let token = flat(ids.group) / args.heads;
    let head = flat(ids.group) % args.heads;
    if token >= args.tokens || slots[token] == NONE { return; }
    let own = vec2u(0u, token);
    let cached = vec2u(slots[token] / args.block_size, slots[token] % args.block_size);
    let read = select(cached, own, args.stores != 0u);
    let written = select(own, cached, args.stores != 0u);
    for (var quad = ids.thread; 4u * quad < args.size; quad += THREADS) {
        let numbers = source_quad(source_row(read.x, read.y, head), quad, args.size);
        result_set_quad(result_row(written.x, written.y, head), quad, args.size, numbers);
    }
}
