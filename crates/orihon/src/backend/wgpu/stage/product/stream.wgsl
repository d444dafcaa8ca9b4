// Few rows by one panel. Each weight is read once, straight into registers. Slices of sixteen
// threads take the units in turn, and their sums are added in order at the end.

const SLICES = THREADS / 16u;

var<workgroup> sliced: array<f32, ROWS * THREADS>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let segment = find_segment(ids.group);
    if segment.count == 0u { return; }
    let lane = ids.thread % 16u;
    let panel = panel_of(segment, ids.group.y * 16u);
    var starts: array<u32, ROWS>;
    unroll r in ROWS {
        starts[r] = input_start(segment, r);
    }
    var sums = array<vec4f, ROWS>();
    for (var unit = ids.thread / 16u; unit < args.units; unit += SLICES) {
        let weights = widen(panel, lane, unit);
        unroll q in 8 {
            unroll r in ROWS {
                sums[r] = fma(weights[q], input_quad(starts[r], unit * 8u + q), sums[r]);
            }
        }
    }
    unroll r in ROWS {
        sliced[r * THREADS + ids.thread] = lane_sum(sums[r]);
    }
    workgroupBarrier();
    let row = ids.thread / 16u;
    if row >= ROWS { return; }
    var sum = 0.0;
    for (var slice = 0u; slice < SLICES; slice++) {
        sum += sliced[row * THREADS + slice * 16u + lane];
    }
    finish(segment, row, ids.group.y * 16u + lane, sum);
}
