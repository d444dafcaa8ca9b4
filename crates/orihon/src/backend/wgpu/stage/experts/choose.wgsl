// Chooses the experts of one row, as `Routing` defines it.

var<storage, read> scores: array<f32>;
// The experts' corrections, and then their scales.
var<storage, read> constants: array<f32>;
// An expert, and the bits of its weight.
var<storage, read_write> choices: array<vec2u>;

var<workgroup> weights: array<f32, EXPERTS>;
var<workgroup> ranks: array<f32, EXPERTS>;
var<workgroup> group_ranks: array<f32, EXPERTS>;

fn keep_best_groups(ids: Ids) {
    let size = EXPERTS / args.groups;
    workgroupBarrier();
    for (var group = ids.thread; group < args.groups; group += THREADS) {
        var two = vec2f(LOWEST / 2.0);
        for (var expert = group * size; expert < (group + 1u) * size; expert++) {
            two = vec2f(max(two.x, ranks[expert]), max(two.y, min(two.x, ranks[expert])));
        }
        group_ranks[group] = two.x + two.y;
    }
    workgroupBarrier();
    for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
        let own = group_ranks[expert / size];
        var ahead = 0u;
        for (var other = 0u; other < args.groups; other++) {
            ahead += u32(group_ranks[other] > own || (group_ranks[other] == own && other < expert / size));
        }
        if ahead >= args.kept_groups { ranks[expert] = LOWEST; }
    }
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let start = ids.group.x * args.stride;
    var peak = LOWEST;
    for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
        peak = max(peak, scores[start + expert]);
    }
    peak = highest(ids, peak);
    var sum = 0.0;
    for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
        sum += exp(scores[start + expert] - peak);
    }
    sum = total(ids, sum);
    for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
        let score = scores[start + expert];
        weights[expert] = select(exp(score - peak) / sum, sigmoid(score), args.by_sigmoid != 0u);
        ranks[expert] = weights[expert] + constants[expert];
    }
    if args.kept_groups < args.groups { keep_best_groups(ids); }

    let first = ids.group.x * args.chosen;
    var taken = 0.0;
    for (var place = 0u; place < args.chosen; place++) {
        var own = Best(LOWEST, NONE);
        for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
            if ranks[expert] > own.value { own = Best(ranks[expert], expert); }
        }
        let best = best_of(ids, own, EXPERTS - 1u).index;
        if best % THREADS == ids.thread { ranks[best] = LOWEST; }
        if ids.thread == 0u { choices[first + place] = vec2u(best, 0u); }
        taken += weights[best];
    }
    if ids.thread != 0u { return; }
    let divisor = select(1.0, taken + 1e-20, args.renormalises != 0u);
    for (var place = first; place < first + args.chosen; place++) {
        let expert = choices[place].x;
        choices[place].y = bitcast<u32>(weights[expert] / divisor * constants[EXPERTS + expert]);
    }
}
