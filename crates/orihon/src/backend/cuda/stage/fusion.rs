//! Which neighbours a product of few rows can take over. `product/fusion.cuh` does their work.

use super::cache::Shape;
use super::design::{Design, Loading};
use super::linear::Product;
use super::preparation::Preparation;
use super::product::{FUSED_ROWS, SplitNorm};
use crate::Result;
use crate::device::cuda::DeviceBuffer;
use crate::ops::Element;

/// What passes between the halves of any [`SplitNorm`].
pub struct SplitNorms {
    weighed: DeviceBuffer,
    squares: DeviceBuffer,
    element: Element,
}

/// Of a row's sums of squares, each for 32 columns.
fn quads(width: usize) -> usize {
    width.div_ceil(4 * 32)
}

impl SplitNorms {
    pub fn sizes(design: Design) -> [usize; 2] {
        let width = design.program.hidden_size;
        [2 * width, 16 * quads(width)].map(|row| row * FUSED_ROWS)
    }

    pub fn new(loading: Loading) -> Result<Self> {
        let [weighed, squares] = loading.buffers(Self::sizes(loading.design))?;
        loading.stream.clear(&squares)?;
        Ok(Self { weighed, squares, element: loading.design.placement.element })
    }

    /// The norm between a product that adds to the residual stream and one that reads it, if they
    /// can share it. The stream could overflow f16 before it is scaled, and FP8's scale depends on
    /// the whole row.
    pub fn between(&self, adding: &Product, reading: &Product) -> Option<SplitNorm> {
        let norm = reading.preparation.as_ref().and_then(Preparation::plain_norm)?;
        let [matrix] = &adding.weights.matrices[..] else { return None };
        (self.element == Element::Bf16).then(|| SplitNorm {
            weight: norm.weight.address(),
            weighed: self.weighed.address(),
            squares: self.squares.address(),
            quads: quads(matrix.height) as u32,
            width: matrix.height as u32,
            epsilon: norm.epsilon,
        })
    }
}

/// Whether the product of queries, keys and values can do a plain RoPE. A block has both members of
/// each pair, but not a whole head to normalise.
pub fn can_rotate(product: &Product, shape: &Shape) -> bool {
    let size = shape.group.head_size;
    shape.cache == shape.activations
        && size.is_multiple_of(64)
        && product.weights.matrices.iter().all(|matrix| matrix.height.is_multiple_of(size))
}
