// The highest finite magnitude of each row.

var<storage, read> input: array<vec4f>;
var<storage, read_write> peaks: array<f32>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    var own = 0.0;
    for (var quad = ids.thread; quad < args.quads; quad += THREADS) {
        let numbers = abs(input[ids.group.x * args.stride + quad]);
        unroll i in 4 {
            if is_finite(numbers[i]) { own = max(own, numbers[i]); }
        }
    }
    own = highest(ids, own);
    if ids.thread == 0u { peaks[ids.group.x] = own; }
}
