// What both kernels of attention share: the plan of `plan.rs`, and the end of a query.
//
// The queries of a sequence that share a key head are numbered by token and then by head. An item
// is `ROWS` of them, with a range of keys.

var<storage, read> plan: array<u32>;
// For each part, key head and row: the sums of values, and then the highest score and the weight.
var<storage, read_write> partials: array<vec4f>;

struct Item {
    sequence: u32,
    batch: u32,
    row: u32,
    tokens: u32,
    // Of the first token, among the keys.
    position: i32,
    source: u32,
    first_query: u32,
    // Keys, or for a merge its parts.
    start: u32,
    end: u32,
    // `NONE` if the item has all keys of its queries.
    part: u32,
}

const ITEM_WORDS = 10u;

fn item_count() -> u32 {
    return plan[2u * args.list + 1u];
}

fn read_item(number: u32) -> Item {
    let at = plan[2u * args.list] + number * ITEM_WORDS;
    return Item(
        plan[at], plan[at + 1u], plan[at + 2u], plan[at + 3u], bitcast<i32>(plan[at + 4u]),
        plan[at + 5u], plan[at + 6u], plan[at + 7u], plan[at + 8u], plan[at + 9u],
    );
}

struct Query {
    token: u32,
    head: u32,
    exists: bool,
}

// Rows beyond the sequence repeat its last token.
fn query_of(item: Item, kv_head: u32, row: u32) -> Query {
    let number = item.first_query + row;
    let token = number / args.sharing;
    let head = kv_head * args.sharing + number % args.sharing;
    return Query(min(token, item.tokens - 1u), head, token < item.tokens);
}

fn partial_at(part: u32, kv_head: u32, row: u32) -> u32 {
    return ((part * args.kv_heads + kv_head) * ROWS + row) * (VALUE_QUADS + 1u);
}

// `peak` is the highest score, and `weight` the sum of the keys' weights relative to it.
fn finish(item: Item, query: Query, quad: u32, sums: vec4f, peak: f32, weight: f32) {
    var top = peak;
    var whole = weight;
    var share = 1.0;
    if sinks_GIVEN {
        let sink = max(sinks_number(sinks_at(0u, 0u, 0u, query.head)), LOWEST);
        top = max(peak, sink);
        share = exp(peak - top);
        whole = weight * share + select(exp(sink - top), 0.0, sink == LOWEST);
    }
    let is_empty = whole == 0.0;
    let row = item.row + query.token;
    let result = sums * select(share / whole, 0.0, is_empty);
    output_set_quad(output_row(item.batch, row, query.head), quad, VALUE_SIZE, result);
    if log_sums_GIVEN && quad == 0u {
        let bits = select(bitcast<u32>(top + log(whole)), 0xff800000u, is_empty);
        log_sums_set_bits(log_sums_row(item.batch, row, query.head), bits);
    }
}
