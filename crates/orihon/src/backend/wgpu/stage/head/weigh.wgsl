// Sums and ranks the weights of a draw. Sums need 64 bits: a `vec2u` has the low word first.
// `THREADS` is 256, one for each value of a byte.

// Two words for each thread.
var<workgroup> tallies: array<atomic<u32>, 2u * THREADS>;

fn tally(index: u32) -> vec2u {
    return vec2u(atomicLoad(&tallies[2u * index]), atomicLoad(&tallies[2u * index + 1u]));
}

fn set_tally(ids: Ids, sum: vec2u) {
    workgroupBarrier();
    atomicStore(&tallies[2u * ids.thread], sum.x);
    atomicStore(&tallies[2u * ids.thread + 1u], sum.y);
    workgroupBarrier();
}

fn plus(a: vec2u, b: vec2u) -> vec2u {
    return a + b + vec2u(0u, u32(a.x + b.x < a.x));
}

fn minus(a: vec2u, b: vec2u) -> vec2u {
    return a - b - vec2u(0u, u32(a.x < b.x));
}

fn is_less(a: vec2u, b: vec2u) -> bool {
    return a.y < b.y || (a.y == b.y && a.x < b.x);
}

fn times(a: u32, b: u32) -> vec2u {
    let x = vec2u(a & 0xffffu, a >> 16u);
    let y = vec2u(b & 0xffffu, b >> 16u);
    let crossed = x * y.yx;
    let middle = plus(vec2u(crossed.x << 16u, crossed.x >> 16u), vec2u(crossed.y << 16u, crossed.y >> 16u));
    return plus(x * y, middle);
}

// `(sum * share) >> 32`.
fn share_of(sum: vec2u, share: u32) -> vec2u {
    return plus(times(sum.y, share), vec2u(times(sum.x, share).y, 0u));
}

fn run_length(tokens: u32) -> u32 {
    return (tokens + THREADS - 1u) / THREADS;
}

// Leaves the weight of each thread's run of tokens in the tallies, and gives that of all.
fn weigh_runs(ids: Ids, first: u32, end: u32, lightest: u32) -> vec2u {
    let own = first + ids.thread * run_length(end - first);
    var sum = vec2u();
    for (var token = own; token < min(end, own + run_length(end - first)); token++) {
        let weight = chances[ids.group.x * args.vocabulary + token];
        sum = plus(sum, vec2u(select(0u, weight, weight >= lightest), 0u));
    }
    set_tally(ids, sum);
    sum = vec2u();
    for (var run = 0u; run < THREADS; run++) { sum = plus(sum, tally(run)); }
    return sum;
}

// The token at which the running weight passes a share of the total, by narrowing its run.
fn drawn(ids: Ids, lightest: u32, share: u32) -> u32 {
    var first = 0u;
    var end = args.vocabulary;
    var left = vec2u();
    while end - first > 1u {
        let sum = weigh_runs(ids, first, end, lightest);
        if end - first == args.vocabulary { left = share_of(sum, share); }
        let length = run_length(end - first);
        for (var run = 0u; first + length < end && !is_less(left, tally(run)); run++) {
            left = minus(left, tally(run));
            first += length;
        }
        end = min(end, first + length);
    }
    return first;
}

// The highest weight such that the tokens from it up reach `needed`, in number or `by_weight`.
// It is found byte by byte. Most tokens have a byte of zero, so that one is never counted.
fn reaching(ids: Ids, needed: vec2u, lightest: u32, by_weight: bool) -> u32 {
    var missing = needed;
    var found = 0u;
    for (var round = 0u; round < 4u; round++) {
        let shift = 24u - 8u * round;
        set_tally(ids, vec2u());
        for (var token = ids.thread; token < args.vocabulary; token += THREADS) {
            let weight = chances[ids.group.x * args.vocabulary + token];
            let byte = (weight >> shift) - (found >> shift);
            if byte - 1u < 255u && weight >= lightest {
                let amount = select(1u, weight, by_weight);
                let before = atomicAdd(&tallies[2u * byte], amount);
                if before + amount < before { atomicAdd(&tallies[2u * byte + 1u], 1u); }
            }
        }
        workgroupBarrier();
        var byte = 255u;
        for (; byte > 0u && is_less(tally(byte), missing); byte--) {
            missing = minus(missing, tally(byte));
        }
        found |= byte << shift;
    }
    return found;
}
