// Normalises and rotates one head of a row. A query goes back to its place, and a key goes to the
// cache with its value.

var<storage, read_write> qkv: array<f32>;
var<storage, read> latents: array<f32>;
var<storage, read> norms: array<f32>;
var<storage, read> step_words: array<u32>;

// A key or a query, and then a value.
var<workgroup> own: array<f32, 2u * MAX_SIZE>;

fn normalise(ids: Ids, start: u32, size: u32, norm: u32) {
    workgroupBarrier();
    if norm == NONE { return; }
    let has_bias = norms[norm + 1u] != 0.0;
    var mean = 0.0;
    if has_bias {
        for (var i = ids.thread; i < size; i += THREADS) { mean += own[start + i]; }
        mean = total(ids, mean) / f32(size);
    }
    var squares = 0.0;
    for (var i = ids.thread; i < size; i += THREADS) {
        squares += (own[start + i] - mean) * (own[start + i] - mean);
    }
    let factor = norm_factor(ids, squares, size, norms[norm]);
    for (var i = ids.thread; i < size; i += THREADS) {
        own[start + i] = (own[start + i] - mean) * factor * norms[norm + 2u + i];
        if has_bias { own[start + i] += norms[norm + 2u + size + i]; }
    }
    workgroupBarrier();
}

fn own_quad(at: u32) -> vec4f {
    return vec4f(own[at], own[at + 1u], own[at + 2u], own[at + 3u]);
}

fn store(ids: Ids, head: u32) {
    let is_latent = args.latent_size > 0u;
    let values = select(MAX_SIZE, 0u, is_latent);
    let value_size = select(args.size, args.latent_size, is_latent);
    var flaw = 0.0;
    for (var i = ids.thread; i < value_size; i += THREADS) {
        let stored = encode(cache_TYPE, own[values + i]);
        let exponent = select(0x7f80u << (cache_BITS - 16u), 0x7c00u, cache_TYPE == F16);
        if (stored & exponent) == exponent { flaw = 1.0; }
    }
    // No weight cancels a value that is not finite, so its key carries the fault instead.
    let is_spoilt = highest(ids, flaw) > 0.0;
    let nan = bitcast<f32>(NONE - u32(flaw));
    let slot = step_words[args.slots_at + ids.group.x * args.row_words];
    let place = vec2u(slot / BLOCK_TOKENS, slot % BLOCK_TOKENS);
    for (var quad = ids.thread; 4u * quad < args.size; quad += THREADS) {
        let fault = select(nan, 0.0, 4u * quad < args.latent_size);
        let key = select(own_quad(4u * quad), vec4f(fault), is_spoilt);
        cache_set_quad(cache_row(place.x, place.y, head), quad, args.size, key);
        if !is_latent {
            let value = select(own_quad(values + 4u * quad), vec4f(), is_spoilt);
            cache_set_quad(cache_row(place.x, place.y, args.kv_heads + head), quad, args.size, value);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let is_key = ids.group.y >= args.query_heads;
    let start = ids.group.x * args.stride + ids.group.y * args.size;
    for (var i = ids.thread; i < args.size; i += THREADS) {
        if is_key && args.latent_size > 0u {
            own[i] = latents[ids.group.x * args.latent_stride + i];
        } else {
            own[i] = qkv[start + i];
            if is_key { own[MAX_SIZE + i] = qkv[start + args.kv_heads * args.size + i]; }
        }
    }
    let normed = select(args.size, args.latent_size, args.latent_size > 0u);
    normalise(ids, 0u, normed, select(args.query_norm, args.key_norm, is_key));
    for (var pair = ids.thread; pair < args.pairs; pair += THREADS) {
        let at = args.angles_at + ids.group.x * args.row_words + 2u * pair;
        let turn = bitcast<vec2f>(vec2u(step_words[at], step_words[at + 1u]));
        let first = args.latent_size + pair;
        let old = vec2f(own[first], own[first + args.pairs]);
        own[first] = old.x * turn.x - old.y * turn.y;
        own[first + args.pairs] = old.y * turn.x + old.x * turn.y;
    }
    normalise(ids, MAX_SIZE, args.size, select(NONE, args.value_norm, is_key));
    if is_key {
        store(ids, ids.group.y - args.query_heads);
    } else {
        for (var i = ids.thread; i < args.size; i += THREADS) { qkv[start + i] = own[i]; }
    }
}
