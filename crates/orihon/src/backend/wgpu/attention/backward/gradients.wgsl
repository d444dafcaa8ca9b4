// The gradients of an item's rows, each summed by one thread in a fixed order.
//
// A workgroup keeps keys with their values if `BY_KEYS`, and otherwise queries with their output's
// gradients. The other side passes through workgroup memory, `CHUNK` quads at a time. The two cases
// are each other's transposes. Of both sides, the values or gradients are the `second` part.

const TILE = 32u;
const CHUNK = 16u;
const PITCH = CHUNK + 1u;
const QUADS = KEY_QUADS + VALUE_QUADS;

var<workgroup> kept: array<vec4f, ROWS * QUADS>;
var<workgroup> staged: array<vec4f, TILE * PITCH>;
// The weights, and then the scores' gradients.
var<workgroup> factors: array<f32, ROWS * (TILE + 1u)>;

// The rows of one head from some index on.
struct Run {
    of_keys: bool,
    head: u32,
    first: u32,
}

// Rows that may not be read become zeros.
fn quad_of(item: Item, run: Run, row: u32, quad: u32, second: bool) -> vec4f {
    let index = run.first + row;
    if run.of_keys {
        let at = item.source + index;
        if index < item.first_key || index >= item.end_key { return vec4f(); }
        if second { return values_quad(values_row(item.batch, at, run.head), quad, VALUE_SIZE); }
        return keys_quad(keys_row(item.batch, at, run.head), quad, KEY_SIZE);
    }
    let at = item.row + index;
    if index >= item.tokens { return vec4f(); }
    if !second { return queries_quad(queries_row(item.batch, at, run.head), quad, KEY_SIZE); }
    return output_gradient_quad(output_gradient_row(item.batch, at, run.head), quad, VALUE_SIZE);
}

fn stage(item: Item, run: Run, thread: u32, first_quad: u32, second: bool) {
    workgroupBarrier();
    for (var index = thread; index < TILE * CHUNK; index += THREADS) {
        staged[index / CHUNK * PITCH + index % CHUNK] =
            quad_of(item, run, index / CHUNK, first_quad + index % CHUNK, second);
    }
    workgroupBarrier();
}

// A thread multiplies one passing row by a few that are kept.
fn products(item: Item, run: Run, thread: u32, second: bool) -> array<vec4f, SCORED_ROWS> {
    let count = select(KEY_QUADS, VALUE_QUADS, second);
    let start = thread / TILE * SCORED_ROWS * QUADS + select(0u, KEY_QUADS, second);
    var sums = array<vec4f, SCORED_ROWS>();
    for (var first = 0u; first < count; first += CHUNK) {
        stage(item, run, thread, first, second);
        for (var quad = 0u; quad < min(CHUNK, count - first); quad++) {
            let numbers = staged[thread % TILE * PITCH + quad];
            unroll r in SCORED_ROWS {
                sums[r] += kept[start + r * QUADS + first + quad] * numbers;
            }
        }
    }
    return sums;
}

// The weight after dropout, and the product's gradient without the scale.
fn differentiate(item: Item, at: vec4u, product: f32, change: f32) -> vec2f {
    if at.z >= item.tokens || at.w >= item.keys { return vec2f(); }
    let plain = capped(product);
    let score = shifted(plain, at, item.position);
    if is_hidden(score) { return vec2f(); }
    let note = notes[note_at(item, at.y, at.z)];
    let factor = dropout_factor(at);
    var slope = 1.0;
    if args.softcap != 0.0 { slope -= (plain / args.softcap) * (plain / args.softcap); }
    return exp(score - note.x) * vec2f(factor, (factor * change - note.y) * slope);
}

// A thread sums one quad of the chunk that is staged, for a few kept rows.
fn mix_staged(thread: u32, earlier: array<vec4f, SUMMED_ROWS>) -> array<vec4f, SUMMED_ROWS> {
    let summing = thread / CHUNK * SUMMED_ROWS;
    var sums = earlier;
    for (var row = 0u; row < TILE && summing < ROWS; row++) {
        let numbers = staged[row * PITCH + thread % CHUNK];
        unroll r in SUMMED_ROWS {
            sums[r] += factors[(summing + r) * (TILE + 1u) + row] * numbers;
        }
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    if flat(ids.group) >= args.count { return; }
    let item = items[args.first_item + flat(ids.group)];
    for (var index = ids.thread; index < ROWS * QUADS; index += THREADS) {
        let second = index % QUADS >= KEY_QUADS;
        let quad = index % QUADS - select(0u, KEY_QUADS, second);
        kept[index] = quad_of(item, Run(BY_KEYS, item.head, item.first), index / QUADS, quad, second);
    }
    let scoring = ids.thread / TILE * SCORED_ROWS;
    let cell = scoring * (TILE + 1u) + ids.thread % TILE;
    var first_sums = array<array<vec4f, SUMMED_ROWS>, KEY_CHUNKS>();
    var value_sums = array<array<vec4f, SUMMED_ROWS>, VALUE_CHUNKS>();
    // Keys meet each head that shares them.
    let heads = select(1u, args.sharing, BY_KEYS);
    for (var head = item.head * heads; head < (item.head + 1u) * heads; head++) {
        for (var tile = item.start / TILE * TILE; tile < item.end; tile += TILE) {
            let run = Run(!BY_KEYS, select(head / args.sharing, head, BY_KEYS), tile);
            let scores = products(item, run, ids.thread, false);
            let changes = products(item, run, ids.thread, true);
            var results: array<vec2f, SCORED_ROWS>;
            unroll r in SCORED_ROWS {
                let pair = vec2u(item.first + scoring + r, tile + ids.thread % TILE);
                let at = vec4u(item.sequence, head, select(pair, pair.yx, BY_KEYS));
                results[r] = differentiate(item, at, lane_sum(scores[r]), lane_sum(changes[r]));
            }
            if BY_KEYS {
                unroll r in SCORED_ROWS {
                    factors[cell + r * (TILE + 1u)] = results[r].x;
                }
                unroll chunk in VALUE_CHUNKS {
                    stage(item, run, ids.thread, chunk * CHUNK, true);
                    value_sums[chunk] = mix_staged(ids.thread, value_sums[chunk]);
                }
                workgroupBarrier();
            }
            unroll r in SCORED_ROWS {
                factors[cell + r * (TILE + 1u)] = results[r].y;
            }
            unroll chunk in KEY_CHUNKS {
                stage(item, run, ids.thread, chunk * CHUNK, false);
                first_sums[chunk] = mix_staged(ids.thread, first_sums[chunk]);
            }
        }
    }

    unroll r in SUMMED_ROWS {
        let own = ids.thread / CHUNK * SUMMED_ROWS + r;
        let row = select(item.row, item.source, BY_KEYS) + item.first + own;
        if own >= ROWS || item.first + own >= select(item.tokens, item.keys, BY_KEYS) { return; }
        unroll chunk in KEY_CHUNKS {
            let quad = chunk * CHUNK + ids.thread % CHUNK;
            let sums = first_sums[chunk][r] * args.scale;
            gradient_set_quad(gradient_row(item.batch, row, item.head), quad, KEY_SIZE, sums);
        }
        unroll chunk in VALUE_CHUNKS {
            let quad = chunk * CHUNK + ids.thread % CHUNK;
            let at = value_gradient_row(item.batch, row, item.head);
            if BY_KEYS { value_gradient_set_quad(at, quad, VALUE_SIZE, value_sums[chunk][r]); }
        }
    }
}
