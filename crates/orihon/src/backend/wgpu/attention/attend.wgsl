// Flash attention for one item and key head. The queries stay in workgroup memory, and tiles of
// keys and values pass through it, `CHUNK` quads at a time.
//
// Tiles start at multiples of their size, so a query's bits do not depend on its item. A latent key
// is the value's quads and then its own.

const TILE = 32u;
const PITCH = CHUNK + 1u;

var<workgroup> asking: array<vec4f, ROWS * KEY_QUADS>;
var<workgroup> staged: array<vec4f, TILE * PITCH>;
// A row's scores, which become its weights.
var<workgroup> weights: array<f32, ROWS * (TILE + 1u)>;
// For each row: the highest score, the weight so far, and by how much the last tile faded that.
var<workgroup> running: array<vec4f, ROWS>;

// The first two indices of a key.
fn key_place(item: Item, key: u32) -> vec2u {
    if args.page_shift == 0u { return vec2u(item.batch, item.source + key); }
    let block = plan[item.source + (key >> args.page_shift)];
    return vec2u(block, key & ((1u << args.page_shift) - 1u));
}

fn query_quad(row: u32, quad: u32) -> vec4f {
    if quad < LATENT_QUADS { return queries_quad(row, quad, LATENT_SIZE); }
    return queries_quad(row + LATENT_SIZE, quad - LATENT_QUADS, KEY_SIZE - LATENT_SIZE);
}

// Keys outside the item may hold anything, so they become zeros.
fn stage(item: Item, ids: Ids, tile: u32, first_quad: u32, of_values: bool) {
    workgroupBarrier();
    for (var index = ids.thread; index < TILE * CHUNK; index += THREADS) {
        let key = tile + index / CHUNK;
        let quad = first_quad + index % CHUNK;
        var numbers = vec4f();
        if key >= item.start && key < item.end {
            let place = key_place(item, key);
            if of_values || quad < LATENT_QUADS {
                numbers = values_quad(values_row(place.x, place.y, ids.group.z), quad, VALUE_SIZE);
            } else {
                let row = keys_row(place.x, place.y, ids.group.z);
                numbers = keys_quad(row, quad - LATENT_QUADS, KEY_SIZE - LATENT_SIZE);
            }
        }
        staged[index / CHUNK * PITCH + index % CHUNK] = numbers;
    }
    workgroupBarrier();
}

fn score(item: Item, query: Query, key: u32, product: f32) -> f32 {
    if key < item.start || key >= item.end { return LOWEST; }
    return shifted(capped(product), vec4u(item.sequence, query.head, query.token, key), item.position);
}

// `at` is the place of the tile's first weight.
fn soften(row: u32, at: vec4u) {
    let before = running[row];
    let first = row * (TILE + 1u);
    var peak = before.x;
    for (var key = 0u; key < TILE; key++) { peak = max(peak, weights[first + key]); }
    var added = 0.0;
    for (var key = 0u; key < TILE; key++) {
        let own = weights[first + key];
        let weight = select(exp(own - peak), 0.0, is_hidden(own));
        weights[first + key] = weight * dropout_factor(at + vec4u(0u, 0u, 0u, key));
        added += weight;
    }
    let fading = select(exp(before.x - peak), 1.0, before.x == peak);
    running[row] = vec4f(peak, before.y * fading + added, fading, 0.0);
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    if flat(ids.group) >= item_count() { return; }
    let item = read_item(flat(ids.group));
    let kv_head = ids.group.z;
    for (var index = ids.thread; index < ROWS * KEY_QUADS; index += THREADS) {
        let query = query_of(item, kv_head, index / KEY_QUADS);
        let row = queries_row(item.batch, item.row + query.token, query.head);
        asking[index] = query_quad(row, index % KEY_QUADS);
    }
    if ids.thread < ROWS { running[ids.thread] = vec4f(LOWEST, 0.0, 0.0, 0.0); }

    // A thread scores one key, and sums one quad of each chunk, both for a few rows.
    let own_key = ids.thread % TILE;
    let scoring = ids.thread / TILE * SCORED_ROWS;
    let own_quad = ids.thread % CHUNK;
    let summing = ids.thread / CHUNK * SUMMED_ROWS;
    var sums = array<vec4f, VALUE_CHUNKS * SUMMED_ROWS>();
    for (var tile = item.start / TILE * TILE; tile < item.end; tile += TILE) {
        var products = array<vec4f, SCORED_ROWS>();
        for (var first = 0u; first < KEY_QUADS; first += CHUNK) {
            stage(item, ids, tile, first, false);
            for (var quad = 0u; quad < min(CHUNK, KEY_QUADS - first); quad++) {
                let numbers = staged[own_key * PITCH + quad];
                unroll r in SCORED_ROWS {
                    products[r] += asking[(scoring + r) * KEY_QUADS + first + quad] * numbers;
                }
            }
        }
        unroll r in SCORED_ROWS {
            let query = query_of(item, kv_head, scoring + r);
            weights[(scoring + r) * (TILE + 1u) + own_key] =
                score(item, query, tile + own_key, lane_sum(products[r]));
        }
        workgroupBarrier();
        if ids.thread < ROWS {
            let query = query_of(item, kv_head, ids.thread);
            soften(ids.thread, vec4u(item.sequence, query.head, query.token, tile));
        }
        unroll chunk in VALUE_CHUNKS {
            stage(item, ids, tile, chunk * CHUNK, true);
            if summing < ROWS {
                unroll r in SUMMED_ROWS {
                    sums[chunk * SUMMED_ROWS + r] *= running[summing + r].z;
                }
                for (var key = 0u; key < TILE; key++) {
                    let numbers = staged[key * PITCH + own_quad];
                    unroll r in SUMMED_ROWS {
                        let weight = weights[(summing + r) * (TILE + 1u) + key];
                        sums[chunk * SUMMED_ROWS + r] += weight * numbers;
                    }
                }
            }
        }
    }

    workgroupBarrier();
    for (var index = 0u; index < VALUE_CHUNKS * SUMMED_ROWS; index++) {
        let row = summing + index % SUMMED_ROWS;
        let quad = index / SUMMED_ROWS * CHUNK + own_quad;
        let query = query_of(item, kv_head, row);
        if row >= ROWS || quad >= VALUE_QUADS || !query.exists { continue; }
        var own = vec4f();
        unroll i in SUMS {
            own = select(own, sums[i], i == index);
        }
        if item.part == NONE {
            finish(item, query, quad, own, running[row].x, running[row].y);
        } else {
            let at = partial_at(item.part, kv_head, row);
            partials[at + quad] = own;
            if quad == 0u { partials[at + VALUE_QUADS] = running[row]; }
        }
    }
}
