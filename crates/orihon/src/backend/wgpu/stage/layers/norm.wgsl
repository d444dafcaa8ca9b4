// Normalises one run of a row, and puts its columns in another order. Without an order the input may
// be the output, which wgpu's native backends allow, though WebGPU does not.

var<storage, read_write> input: array<f32>;
var<storage, read_write> output: array<f32>;
var<storage, read> weights: array<f32>;
var<storage, read> biases: array<f32>;
var<storage, read> order: array<u32>;
// For the head: a pick's record begins with its row.
var<storage, read> picks: array<u32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    var row = ids.group.x;
    if args.first_pick != NONE { row = picks[args.first_pick + row * PICK_WORDS]; }
    let source = row * args.input_stride + ids.group.y * args.run;
    let result = ids.group.x * args.output_stride + ids.group.y * args.run;
    var mean = 0.0;
    if args.has_bias != 0u {
        for (var column = ids.thread; column < args.run; column += THREADS) {
            mean += input[source + column];
        }
        mean = total(ids, mean) / f32(args.run);
    }
    var squares = 0.0;
    for (var column = ids.thread; column < args.run; column += THREADS) {
        let centred = input[source + column] - mean;
        squares += centred * centred;
    }
    let factor = norm_factor(ids, squares, args.run, args.epsilon);
    for (var column = ids.thread; column < args.run; column += THREADS) {
        var own = column;
        if args.has_order != 0u { own = order[column]; }
        var value = input[source + own];
        if args.has_norm != 0u { value = (value - mean) * factor * weights[own]; }
        if args.has_bias != 0u { value += biases[own]; }
        if args.adds != 0u { value += output[result + column]; }
        output[result + column] = value * args.scale;
    }
}
