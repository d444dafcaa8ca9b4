// Merges the parts of an item whose keys were split. A workgroup takes one query.

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let item = read_item(ids.group.x);
    let query = query_of(item, ids.group.z, ids.group.y);
    if !query.exists { return; }
    var peak = LOWEST;
    for (var part = item.start; part < item.end; part++) {
        peak = max(peak, partials[partial_at(part, ids.group.z, ids.group.y) + VALUE_QUADS].x);
    }
    for (var quad = ids.thread; quad < VALUE_QUADS; quad += THREADS) {
        var sums = vec4f();
        var weight = 0.0;
        for (var part = item.start; part < item.end; part++) {
            let at = partial_at(part, ids.group.z, ids.group.y);
            let own = partials[at + VALUE_QUADS];
            let share = exp(own.x - peak);
            sums += share * partials[at + quad];
            weight += share * own.y;
        }
        finish(item, query, quad, sums, peak, weight);
    }
}
