// Copies a row for one of its choices, with the columns in that expert's order.

var<storage, read> choices: array<vec2u>;
var<storage, read> orders: array<u32>;
var<storage, read> input: array<f32>;
var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let choice = ids.group.x * args.chosen + ids.group.z;
    let column = ids.group.y * THREADS + ids.thread;
    if column >= args.width { return; }
    let source = orders[choices[choice].x * args.width + column];
    output[choice * args.width + column] = input[choice / args.sharing * args.width + source];
}
