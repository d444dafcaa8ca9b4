// The causal convolution and its SiLU, in place. A thread takes one column of an entry.

var<storage, read> taps: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let column = ids.group.y * THREADS + ids.thread;
    if column >= args.width { return; }
    let entry = read_entry(ids.group.x);
    var inputs = array<f32, KEPT + 1u>();
    unroll i in KEPT {
        if !entry.is_fresh {
            inputs[i] = states[entry.before + args.history_at + i * args.width + column];
        }
    }
    for (var row = entry.first_row; row < entry.end_row; row++) {
        inputs[KEPT] = qkv[row * args.stride + column];
        var sum = inputs[KEPT] * taps[KEPT * args.width + column];
        unroll i in KEPT {
            sum += inputs[i] * taps[i * args.width + column];
            inputs[i] = inputs[i + 1u];
        }
        qkv[row * args.stride + column] = sum * sigmoid(sum);
    }
    unroll i in KEPT {
        states[entry.after + args.history_at + i * args.width + column] = inputs[i];
    }
}
