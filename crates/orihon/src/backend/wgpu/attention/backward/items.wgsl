// What the kernels of the backward pass share. `backend/backward.rs` says how it is divided.

struct Item {
    sequence: u32,
    batch: u32,
    // Of the sequence's first token, and of its first key.
    row: u32,
    source: u32,
    position: i32,
    tokens: u32,
    keys: u32,
    // A key outside them may hold NaN.
    first_key: u32,
    end_key: u32,
    noted: u32,
    // Of the side that it keeps.
    head: u32,
    first: u32,
    // The tokens or keys of the other side.
    start: u32,
    end: u32,
}

var<storage, read> items: array<Item>;
// By head and token: the log-sum-exp, and the dot product of the output and its gradient. Where there
// is no token, or it has no score, they are `-LOWEST` and zero.
var<storage, read_write> notes: array<vec2f>;

fn note_at(item: Item, head: u32, token: u32) -> u32 {
    return head * args.noted + item.noted + token;
}
