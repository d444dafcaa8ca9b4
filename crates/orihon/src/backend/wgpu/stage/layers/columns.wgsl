// Copies some columns of each head, or multiplies the output by their sigmoid.

var<storage, read> input: array<f32>;
var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let index = ids.group.y * THREADS + ids.thread;
    let head = index / args.size;
    if head >= args.heads { return; }
    let column = index % args.size;
    let value = input[ids.group.x * args.input_stride + head * args.input_step + args.input_start + column];
    let at = ids.group.x * args.output_stride + head * args.output_step + args.output_start + column;
    if args.gates != 0u { output[at] *= sigmoid(value); } else { output[at] = value; }
}
