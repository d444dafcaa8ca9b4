// What both kernels of a recurrent layer share. A block of `states` has each head's matrix, by key
// and then by value, and then the convolution's last inputs.

var<storage, read> step_words: array<u32>;
var<storage, read_write> states: array<f32>;
var<storage, read_write> qkv: array<f32>;

struct Entry {
    first_row: u32,
    end_row: u32,
    is_fresh: bool,
    // Where the state is before these rows, and where it goes. They may be the same.
    before: u32,
    after: u32,
}

fn read_entry(index: u32) -> Entry {
    let at = args.entries_at + index * args.entry_words;
    let blocks = at + args.state_in_entry;
    return Entry(
        step_words[at],
        step_words[at] + step_words[at + 1u],
        step_words[at + 2u] == 0u,
        step_words[blocks] * args.block_numbers,
        step_words[blocks + 1u] * args.block_numbers,
    );
}
