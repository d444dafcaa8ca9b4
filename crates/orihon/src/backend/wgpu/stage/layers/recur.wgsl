// Gated DeltaNet for one head of an entry, token by token. A thread keeps one value's column of the
// state in registers.

var<storage, read_write> output: array<f32>;
// The rates of decay, their biases, and the norm's weights.
var<storage, read> constants: array<f32>;

const KEY_SIZE = 4u * KEY_QUADS;

var<workgroup> query: array<vec4f, KEY_QUADS>;
var<workgroup> key: array<vec4f, KEY_QUADS>;

fn qkv_quad(at: u32) -> vec4f {
    return vec4f(qkv[at], qkv[at + 1u], qkv[at + 2u], qkv[at + 3u]);
}

// A GPU's logarithm is coarse near one, where the series is not.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let ratio = small / (2.0 + small);
    let square = ratio * ratio;
    var series = 0.0;
    for (var odd = 13.0; odd > 0.0; odd -= 2.0) { series = series * square + 1.0 / odd; }
    return max(x, 0.0) + 2.0 * ratio * series;
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let entry = read_entry(ids.group.x);
    let head = ids.group.y;
    let key_head = select(head / (args.heads / args.key_heads), head % args.key_heads, args.tiled != 0u);
    let has_value = ids.thread < args.value_size;
    let value = min(ids.thread, args.value_size - 1u);
    let column = head * KEY_SIZE * args.value_size + value;
    var state = array<vec4f, KEY_QUADS>();
    if !entry.is_fresh {
        unroll q in KEY_QUADS {
            unroll i in 4 {
                state[q][i] = states[entry.before + column + (4u * q + i) * args.value_size];
            }
        }
    }
    let keys_at = args.key_heads * KEY_SIZE;
    let own = head * args.value_size + value;
    for (var row = entry.first_row; row < entry.end_row; row++) {
        let start = row * args.stride;
        var squares = vec2f();
        for (var quad = ids.thread; quad < KEY_QUADS; quad += THREADS) {
            let at = start + key_head * KEY_SIZE + 4u * quad;
            query[quad] = qkv_quad(at);
            key[quad] = qkv_quad(at + keys_at);
            squares += vec2f(dot(query[quad], query[quad]), dot(key[quad], key[quad]));
        }
        let query_scale = 1.0 / sqrt((total(ids, squares.x) + 1e-6) * f32(KEY_SIZE));
        let key_scale = 1.0 / sqrt(total(ids, squares.y) + 1e-6);
        let scalars = start + args.width + args.heads * args.value_size + head;
        let decay =
            exp(-constants[head] * softplus(qkv[scalars + args.heads] + constants[args.heads + head]));

        var recalled = vec4f();
        unroll q in KEY_QUADS {
            state[q] *= decay;
            recalled += state[q] * key[q];
        }
        let surprise = qkv[start + 2u * keys_at + own] - lane_sum(recalled) * key_scale;
        let change = surprise * sigmoid(qkv[scalars]) * key_scale;
        var answers = vec4f();
        unroll q in KEY_QUADS {
            state[q] += change * key[q];
            answers += state[q] * query[q];
        }
        let answer = select(0.0, lane_sum(answers) * query_scale, has_value);
        let factor = norm_factor(ids, answer * answer, args.value_size, args.epsilon);
        if has_value {
            let gate = qkv[start + args.width + own];
            let normed = answer * factor * constants[2u * args.heads + value];
            output[row * args.output_stride + own] = normed * gate * sigmoid(gate);
        }
    }
    if has_value {
        unroll q in KEY_QUADS {
            unroll i in 4 {
                states[entry.after + column + (4u * q + i) * args.value_size] = state[q][i];
            }
        }
    }
}
