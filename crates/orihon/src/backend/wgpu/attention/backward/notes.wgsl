// Takes the notes of an item's tokens, with eight threads for each.

var<workgroup> parts: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    if flat(ids.group) >= args.count { return; }
    let item = items[args.first_item + flat(ids.group)];
    let token = item.first + ids.thread / 8u;
    let row = item.row + token;
    var sums = vec4f();
    for (var quad = ids.thread % 8u; quad < VALUE_QUADS && token < item.tokens; quad += 8u) {
        let gradient = output_gradient_row(item.batch, row, item.head);
        sums += output_quad(output_row(item.batch, row, item.head), quad, VALUE_SIZE)
            * output_gradient_quad(gradient, quad, VALUE_SIZE);
    }
    parts[ids.thread] = lane_sum(sums);
    workgroupBarrier();
    if ids.thread % 8u != 0u { return; }
    var note = vec2f(-LOWEST, 0.0);
    for (var part = 0u; part < 8u; part++) { note.y += parts[ids.thread + part]; }
    if token < item.tokens {
        let at = log_sums_row(item.batch, row, item.head);
        if log_sums[at] != 0xff800000u { note.x = log_sums_number(at); }
    }
    notes[note_at(item, item.head, token)] = note;
}
