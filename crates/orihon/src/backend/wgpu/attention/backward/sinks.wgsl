// The gradient of one head's sink.

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let head = ids.group.x;
    let sink = max(sinks_number(sinks_at(0u, 0u, 0u, head)), LOWEST);
    var sum = 0.0;
    for (var index = ids.thread; index < args.noted; index += THREADS) {
        let note = notes[head * args.noted + index];
        if note.x != -LOWEST { sum += exp(sink - note.x) * note.y; }
    }
    sum = total(ids, sum);
    if ids.thread == 0u { sink_gradient_set_bits(sink_gradient_at(0u, 0u, 0u, head), bitcast<u32>(-sum)); }
}
