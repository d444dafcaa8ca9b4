// 64 rows by 128 columns. For each unit, half of the threads widen the weights into workgroup memory
// while the others bring the inputs. Then each sums 4 rows by 8 columns, in f32 whatever a `Quad` is.

const COLUMNS = 128u;
// One more keeps the threads that store a row on different banks.
const ROW_PITCH = ROWS + 1u;

// Both by quad.
var<workgroup> weight_tile: array<Quad, 8u * COLUMNS>;
var<workgroup> input_tile: array<Quad, 8u * ROW_PITCH>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let segment = find_segment(ids.group);
    if segment.count == 0u { return; }
    let first_column = ids.group.y * COLUMNS;
    let panel = panel_of(segment, first_column + ids.thread);
    let bringing = vec2u(ids.thread % COLUMNS / 8u, ids.thread % 8u);
    var starts: array<u32, 4>;
    var scales: array<f32, 4>;
    unroll i in 4 {
        starts[i] = input_start(segment, bringing.x + 16u * i);
        scales[i] = scale_of(segment, bringing.x + 16u * i);
    }
    let own = vec2u(ids.thread / 16u, ids.thread % 16u);
    // By column, with a row in each lane.
    var sums = array<vec4f, 8>();
    for (var unit = 0u; unit < args.units; unit++) {
        if ids.thread < COLUMNS {
            let weights = widen(panel, ids.thread % 16u, unit);
            unroll q in 8 {
                weight_tile[q * COLUMNS + ids.thread] = Quad(weights[q]);
            }
        } else {
            unroll i in 4 {
                input_tile[bringing.y * ROW_PITCH + bringing.x + 16u * i] =
                    Quad(input_quad(starts[i], unit * 8u + bringing.y) * scales[i]);
            }
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let at = quad * ROW_PITCH + own.x;
            let x = transpose(mat4x4f(
                vec4f(input_tile[at]), vec4f(input_tile[at + 16u]),
                vec4f(input_tile[at + 32u]), vec4f(input_tile[at + 48u]),
            ));
            unroll j in 8 {
                let w = vec4f(weight_tile[quad * COLUMNS + own.y + 16u * j]);
                unroll k in 4 {
                    sums[j] = fma(x[k], vec4f(w[k]), sums[j]);
                }
            }
        }
        workgroupBarrier();
    }
    // In a loop, so that the epilogue's code is there only once.
    for (var index = 0u; index < 32u; index++) {
        var column = vec4f();
        unroll j in 8 {
            column = select(column, sums[j], j == index / 4u);
        }
        let row = own.x + 16u * (index % 4u);
        let sum = column[index % 4u] / scale_of(segment, row);
        finish(segment, row, first_column + own.y + 16u * (index / 4u), sum);
    }
}
