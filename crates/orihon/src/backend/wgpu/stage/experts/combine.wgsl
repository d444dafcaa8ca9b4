// Adds up a row's experts, the best first and the shared one last.

var<storage, read> choices: array<vec2u>;
var<storage, read> routed: array<f32>;
var<storage, read> shared_rows: array<f32>;
var<storage, read> scores: array<f32>;
var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let row = ids.group.x;
    let column = ids.group.y * THREADS + ids.thread;
    if column >= args.width { return; }
    var sum = 0.0;
    for (var choice = row * args.chosen; choice < (row + 1u) * args.chosen; choice++) {
        sum += bitcast<f32>(choices[choice].y) * routed[choice * args.width + column];
    }
    if args.has_shared != 0u {
        var weight = 1.0;
        if args.gates_shared != 0u { weight = sigmoid(scores[row * args.score_stride + args.experts]); }
        sum += weight * shared_rows[row * args.width + column];
    }
    if args.adds != 0u { sum += output[row * args.stride + column]; }
    output[row * args.stride + column] = sum;
}
