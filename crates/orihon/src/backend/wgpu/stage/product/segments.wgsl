// What all products share. A workgroup multiplies a segment, of up to `ROWS` rows, by some panels of
// one matrix. The grid is by segment, panels and matrix, so that those with the same weights run
// together.

var<storage, read> input: array<vec4f>;
var<storage, read_write> output: array<f32>;
var<storage, read> biases: array<f32>;
var<storage, read> layer_inputs: array<f32>;
// It has the number of rows. For experts it has their order, the number of segments, and for each
// its expert, its start in that order and its length.
var<storage, read> routes: array<u32>;

const STORE = 0u;
const ADD = 1u;
const ACTIVATE = 2u;
// The output already holds what the gate multiplies.
const GATE = 3u;
const GATE_LAYER_INPUT = 4u;

const SILU = 0u;
const GELU = 1u;
const TANH_GELU = 2u;
const CLAMPED = 3u;
const SOFTCAP = 4u;

struct Segment {
    // Within the sheet.
    matrix: u32,
    first: u32,
    // Zero if this workgroup has nothing to do.
    count: u32,
}

fn find_segment(group: vec3u) -> Segment {
    let count = routes[args.count_at];
    if args.is_routed == 0u {
        return Segment(group.z, group.x * ROWS, min(ROWS, count - group.x * ROWS));
    }
    let at = args.count_at + 1u + 3u * group.x;
    let matrix = routes[at] - args.first_matrix;
    return Segment(matrix, routes[at + 1u], routes[at + 2u] * u32(group.x < count && matrix < args.matrices));
}

// Those beyond the segment repeat its last row.
fn output_row(segment: Segment, index: u32) -> u32 {
    let place = segment.first + min(index, segment.count - 1u);
    if args.is_routed == 0u { return place; }
    return routes[place];
}

fn input_row(segment: Segment, index: u32) -> u32 {
    return output_row(segment, index) / args.input_sharing;
}

fn input_start(segment: Segment, index: u32) -> u32 {
    let head = args.first_matrix + segment.matrix;
    return input_row(segment, index) * args.input_stride + head * args.input_step;
}

// What lies beyond the matrix's columns may be NaN.
fn input_quad(start: u32, quad: u32) -> vec4f {
    if IS_RAGGED && quad >= args.quads { return vec4f(); }
    return input[start + quad];
}

fn panel_of(segment: Segment, column: u32) -> u32 {
    let panels = (args.height + 15u) / 16u;
    return segment.matrix * panels + min(column / 16u, panels - 1u);
}

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
fn normal_share(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(x));
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < 0.0);
}

fn activate(x: f32) -> f32 {
    switch args.activation {
        case GELU: { return x * normal_share(x); }
        case TANH_GELU: { return x * sigmoid(1.59576912 * (x + 0.044715 * x * x * x)); }
        case CLAMPED: {
            let kept = select(x, args.limit, x > args.limit);
            return kept * sigmoid(1.702 * kept);
        }
        case SOFTCAP: { return args.limit * fine_tanh(x / args.limit); }
        default: { return x * sigmoid(x); }
    }
}

fn finish(segment: Segment, index: u32, column: u32, sum: f32) {
    if index >= segment.count || column >= args.height { return; }
    let row = output_row(segment, index);
    let matrix = args.first_matrix + segment.matrix;
    let own = args.first_column + column;
    let at = row * args.output_stride + matrix * args.output_step + own;
    var value = sum;
    if args.bias_step != NONE { value += biases[matrix * args.bias_step + own]; }
    if args.epilogue == ADD { value += output[at]; }
    if args.epilogue >= ACTIVATE { value = activate(value); }
    if args.epilogue >= GATE {
        var up = output[at];
        if args.epilogue == GATE_LAYER_INPUT {
            up = layer_inputs[row * args.layer_stride + args.layer_start + own];
        }
        if args.activation == CLAMPED { up = clamp(up, -args.limit, args.limit) + 1.0; }
        value *= up;
    }
    output[at] = value;
}
