// One workgroup orders all choices by expert, and cuts them into the segments of
// `product/segments.wgsl`. The order within an expert varies, but no result depends on it.

var<storage, read> step_words: array<u32>;
var<storage, read> choices: array<vec2u>;
var<storage, read_write> routes: array<u32>;

// Each expert's count, which becomes the place of its next choice.
var<workgroup> places: array<atomic<u32>, EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let count = step_words[0] * args.chosen;
    for (var expert = ids.thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&places[expert], 0u);
    }
    workgroupBarrier();
    for (var choice = ids.thread; choice < count; choice += THREADS) {
        atomicAdd(&places[choices[choice].x], 1u);
    }
    workgroupBarrier();
    if ids.thread == 0u {
        var start = 0u;
        var segments = 0u;
        for (var expert = 0u; expert < EXPERTS; expert++) {
            let end = start + atomicExchange(&places[expert], start);
            for (; start < end; start = min(start + args.segment_rows, end)) {
                let at = args.count_at + 1u + 3u * segments;
                routes[at] = expert;
                routes[at + 1u] = start;
                routes[at + 2u] = min(args.segment_rows, end - start);
                segments++;
            }
        }
        routes[args.count_at] = segments;
    }
    workgroupBarrier();
    for (var choice = ids.thread; choice < count; choice += THREADS) {
        routes[atomicAdd(&places[choices[choice].x], 1u)] = choice;
    }
}
