// Brings an input row into f16's range, by a power of two that makes its peak less than 2^14.

var<storage, read> peaks: array<f32>;

fn scale_of(segment: Segment, index: u32) -> f32 {
    let exponent = bitcast<u32>(peaks[input_row(segment, index)]) >> 23u;
    return bitcast<f32>((267u - clamp(exponent, 27u, 254u)) << 23u);
}
