enable f16;
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);

// 64 rows by 128 columns, on cooperative matrices of f16. Two units at a time pass through workgroup
// memory, and each team, which is a subgroup, sums all rows for its own columns.
//
// All threads have the same segment, which naga cannot tell: hence the directive.

const COLUMNS = 128u;
const DEPTH = 64u;
const WEIGHT_PITCH = COLUMNS + 8u;
const INPUT_PITCH = DEPTH + 8u;
const CELLS = SIDE * SIDE;

// By depth, and by row.
var<workgroup> weight_tile: array<f16, DEPTH * WEIGHT_PITCH>;
var<workgroup> input_tile: array<f16, ROWS * INPUT_PITCH>;
var<workgroup> results: array<f32, TEAMS * CELLS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let segment = find_segment(group);
    if segment.count == 0u { return; }
    let first_column = group.y * COLUMNS;
    let panel = panel_of(segment, first_column + thread % COLUMNS);
    var starts: array<u32, 4>;
    var scales: array<f32, 4>;
    unroll i in 4 {
        starts[i] = input_start(segment, thread / 16u + 16u * i);
        scales[i] = scale_of(segment, thread / 16u + 16u * i);
    }
    // Where there are more subgroups than teams, some do the same work twice.
    let team = subgroup % TEAMS;
    for (var cell = thread; cell < CELLS; cell += THREADS) { results[cell] = 0.0; }
    workgroupBarrier();
    var sums: array<Sums, SUMS>;
    unroll s in SUMS {
        sums[s] = coopLoadT<Sums>(&results[0], SIDE);
    }

    for (var first = 0u; first < args.units; first += 2u) {
        let unit = first + thread / COLUMNS;
        let weights = widen(panel, thread % 16u, min(unit, args.units - 1u));
        let quad = first * 8u + thread % 16u;
        var numbers: array<vec4f, 4>;
        unroll i in 4 {
            numbers[i] = vec4f();
            if quad < args.quads { numbers[i] = input[starts[i] + quad] * scales[i]; }
        }
        workgroupBarrier();
        unroll q in 8 {
            unroll k in 4 {
                let depth = thread / COLUMNS * 32u + 4u * q + k;
                weight_tile[depth * WEIGHT_PITCH + thread % COLUMNS] = f16(weights[q][k]);
            }
        }
        unroll i in 4 {
            unroll k in 4 {
                let row = thread / 16u + 16u * i;
                input_tile[row * INPUT_PITCH + thread % 16u * 4u + k] = f16(numbers[i][k]);
            }
        }
        workgroupBarrier();
        for (var depth = 0u; depth < DEPTH; depth += SIDE) {
            unroll s in SUMS {
                let row = s / ACROSS * SIDE;
                let column = (team * ACROSS + s % ACROSS) * SIDE;
                let a = coopLoadT<Inputs>(&input_tile[row * INPUT_PITCH + depth], INPUT_PITCH);
                let b = coopLoadT<Weights>(&weight_tile[depth * WEIGHT_PITCH + column], WEIGHT_PITCH);
                sums[s] = coopMultiplyAdd(a, b, sums[s]);
            }
        }
    }

    for (var turn = 0u; turn < SUMS; turn++) {
        workgroupBarrier();
        unroll s in SUMS {
            if turn == s { coopStoreT(sums[s], &results[team * CELLS], SIDE); }
        }
        workgroupBarrier();
        for (var cell = thread; cell < TEAMS * CELLS; cell += THREADS) {
            let row = turn / ACROSS * SIDE + cell % CELLS / SIDE;
            let column = (cell / CELLS * ACROSS + turn % ACROSS) * SIDE + cell % SIDE;
            finish(segment, row, first_column + column, results[cell] / scale_of(segment, row));
        }
    }
}
