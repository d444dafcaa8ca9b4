// Puts in the tokens that the step before sampled, which the host does not know yet.

var<storage, read_write> step_words: array<u32>;
var<storage, read> results: array<u32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let row = ids.group.x * THREADS + ids.thread;
    if row >= step_words[0] { return; }
    let at = args.tokens_at + row * args.stride;
    if step_words[at] >= SAMPLED { step_words[at] = results[step_words[at] - SAMPLED]; }
}
