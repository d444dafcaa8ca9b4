// 64 rows by 128 columns, in f32. For each unit, half of the threads widen the weights into
// workgroup memory while the others bring the inputs. Then each sums 4 rows by 8 columns.

const COLUMNS = 128u;
// One more keeps the threads that store a row on different banks.
const ROW_PITCH = ROWS + 1u;

// Both by quad.
var<workgroup> weight_tile: array<vec4f, 8u * COLUMNS>;
var<workgroup> input_tile: array<vec4f, 8u * ROW_PITCH>;

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    let segment = find_segment(ids.group);
    if segment.count == 0u { return; }
    let first_column = ids.group.y * COLUMNS;
    let panel = panel_of(segment, first_column + ids.thread);
    let bringing = vec2u(ids.thread % COLUMNS / 8u, ids.thread % 8u);
    var starts: array<u32, 4>;
    unroll i in 4 {
        starts[i] = input_start(segment, bringing.x + 16u * i);
    }
    let own = vec2u(ids.thread / 16u, ids.thread % 16u);
    // By column, with a row in each lane.
    var sums = array<vec4f, 8>();
    for (var unit = 0u; unit < args.units; unit++) {
        if ids.thread < COLUMNS {
            let weights = widen(panel, ids.thread % 16u, unit);
            unroll q in 8 {
                weight_tile[q * COLUMNS + ids.thread] = weights[q];
            }
        } else {
            unroll i in 4 {
                input_tile[bringing.y * ROW_PITCH + bringing.x + 16u * i] =
                    input_quad(starts[i], unit * 8u + bringing.y);
            }
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8u; quad++) {
            let at = quad * ROW_PITCH + own.x;
            let x = transpose(mat4x4f(
                input_tile[at], input_tile[at + 16u], input_tile[at + 32u], input_tile[at + 48u],
            ));
            unroll j in 8 {
                let w = weight_tile[quad * COLUMNS + own.y + 16u * j];
                unroll k in 4 {
                    sums[j] = fma(x[k], vec4f(w[k]), sums[j]);
                }
            }
        }
        workgroupBarrier();
    }
    // Through workgroup memory, so that the epilogue's code is there only once.
    unroll half in 2 {
        unroll j in 4 {
            weight_tile[j * THREADS + ids.thread] = sums[4u * half + j];
        }
        for (var index = 0u; index < 16u; index++) {
            let column = first_column + own.y + 16u * (4u * half + index / 4u);
            let sum = weight_tile[index / 4u * THREADS + ids.thread][index % 4u];
            finish(segment, own.x + 16u * (index % 4u), column, sum);
        }
    }
}
