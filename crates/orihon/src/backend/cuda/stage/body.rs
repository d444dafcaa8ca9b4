//! The ops between the embedding and the head, and which of them a step of few rows fuses.

use super::attention::{self, Attention};
use super::buffers::Buffers;
use super::cache::{Cache, RopeAndStore};
use super::kernel::Kernels;
use super::linear::{Linear, Multiplier, Product};
use super::preparation::Preparation;
use super::product::{Epilogue, FUSED_ROWS, SplitNorm};
use super::upload::{Upload, Uploaded};
use super::weights::Weights;
use super::{Setting, cache};
use crate::Result;
use crate::backend::cuda::attention::Work;
use crate::device::cuda::{DeviceBuffer, Gpu, Stream};
use crate::ops::{Attend, Buffer, Element, Op, Program, Step};

pub struct Body {
    ops: Vec<Compiled>,
    /// By cache group.
    attention: Vec<Attention>,
    /// Between the halves of a [`SplitNorm`].
    weighed: DeviceBuffer,
    squares: DeviceBuffer,
}

enum Compiled {
    Linear(Linear),
    RopeAndStore(RopeAndStore),
    Attend(Attend),
}

/// All that the body's launches depend on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Plan {
    /// With padding.
    pub rows: usize,
    /// Whether each sequence has one row.
    decodes: bool,
    /// Each group's slots and items.
    groups: Vec<(usize, [Work; 2])>,
}

/// Of a row's sums of squares, each for 32 columns.
fn quads(width: usize) -> usize {
    width.div_ceil(4 * 32)
}

impl Body {
    /// Of `weighed` and `squares`.
    pub fn sizes(program: &Program) -> [usize; 2] {
        [2 * program.hidden_size, 16 * quads(program.hidden_size)].map(|row| row * FUSED_ROWS)
    }

    pub fn new(
        (gpu, stream, kernels): (&Gpu, &Stream, &Kernels),
        setting: Setting,
        program: &Program,
        weights: &Weights,
        caches: &[Cache],
    ) -> Result<Self> {
        let mut ops = Vec::new();
        for op in &program.ops {
            ops.push(match op {
                Op::Embed(_) | Op::Head(_) => continue,
                Op::Linear(linear) => {
                    let product = Product::new(stream, kernels, op, weights)?;
                    Compiled::Linear(Linear::new(stream, linear, product)?)
                }
                Op::RopeAndStore(op) => {
                    let rope = &program.ropes[op.rope.expect("the op is supported")];
                    let shape = &caches[op.cache.group].shape;
                    Compiled::RopeAndStore(RopeAndStore::new((stream, kernels), shape, op, rope)?)
                }
                Op::Attend(op) => Compiled::Attend(op.clone()),
                _ => unreachable!("the op is supported"),
            });
        }
        let attention = |cache: &Cache| {
            Attention::new(gpu, stream, kernels, attention::route(&cache.shape, setting))
        };
        let [weighed, squares] = Self::sizes(program);
        Ok(Self {
            ops,
            attention: caches.iter().map(attention).collect::<Result<_>>()?,
            weighed: DeviceBuffer::new(gpu, weighed)?,
            squares: stream.buffer_of(&vec![0u8; squares])?,
        })
    }

    /// Adds the step's slots and items to `upload`. If it `recurs`, the plan depends only on `rows`.
    pub fn plan(&self, step: &Step, rows: usize, recurs: bool, upload: &mut Upload) -> Plan {
        let of_group = |(index, attention): (usize, &Attention)| {
            let slots = upload.place(cache::slots(step, index).take(rows));
            (slots, attention.plan(step, index, recurs.then_some(rows), upload))
        };
        let groups = self.attention.iter().enumerate().map(of_group).collect();
        Plan { rows, decodes: step.rows() == step.entries.len(), groups }
    }

    /// Each op waits for its own weights only, so a step overlaps their return from the host.
    ///
    /// # Safety
    /// `upload` holds an admitted step with this plan, whose blocks are committed. The buffers were
    /// sized for this program, and the weights have been fetched.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        (multiplier, buffers): (&mut Multiplier, &Buffers),
        (upload, plan): (Uploaded, &Plan),
        (weights, caches): (&mut Weights, &mut [Cache]),
    ) -> Result<()> {
        let slots = |op: &RopeAndStore| upload.records(plan.groups[op.cache.group].0);
        let (mut ops, mut begun) = (self.ops.iter().peekable(), None);
        while let Some(op) = ops.next() {
            match op {
                Compiled::Linear(op) => {
                    let mut results = op.results(buffers, plan.rows);
                    results.norm = begun.take().unwrap_or_default();
                    let fuses = plan.rows <= FUSED_ROWS && multiplier.can_fuse(&op.product);
                    match ops.peek().filter(|_| fuses) {
                        Some(Compiled::Linear(next)) if multiplier.can_fuse(&next.product) => {
                            begun = self.split_norm(op, next, weights.placement.element);
                            if let Some(norm) = begun {
                                (results.epilogue, results.norm) = (Epilogue::AddAndWeigh, norm);
                            }
                        }
                        Some(Compiled::RopeAndStore(next)) if plan.decodes => {
                            let cache = &caches[next.cache.group];
                            if can_rotate(op, next, cache) {
                                results = results.rotated(cache.rotation(next, slots(next)));
                                ops.next();
                            }
                        }
                        _ => {}
                    }
                    weights.wait_for(stream, op.product.weights.end)?;
                    let input = (op.input, 0);
                    // SAFETY: the caller's promise.
                    unsafe { multiplier.multiply(stream, buffers, &op.product, input, results) }
                }
                Compiled::RopeAndStore(op) => {
                    let (cache, qkv) = (&mut caches[op.cache.group], buffers.of(Buffer::Qkv));
                    // SAFETY: the caller's promise.
                    unsafe { cache.rope_and_store(stream, op, qkv, slots(op), plan.rows) }
                }
                Compiled::Attend(op) => {
                    let group = op.cache.group;
                    let (own, works) = (&self.attention[group], plan.groups[group].1);
                    // SAFETY: the caller's promise.
                    unsafe { own.launch(stream, op, &caches[group], buffers, upload, works) }
                }
            }?;
        }
        Ok(())
    }

    /// The norm between two products, if they can share it. The residual stream could overflow f16
    /// before it is scaled, and FP8's scale depends on the whole row.
    fn split_norm(&self, op: &Linear, next: &Linear, element: Element) -> Option<SplitNorm> {
        let norm = next.product.preparation.as_ref().and_then(Preparation::plain_norm)?;
        let [matrix] = &op.product.weights.matrices[..] else { return None };
        (op.output == Buffer::Hidden && element == Element::Bf16).then(|| SplitNorm {
            weight: norm.weight.address(),
            weighed: self.weighed.address(),
            squares: self.squares.address(),
            quads: quads(matrix.height) as u32,
            width: matrix.height as u32,
            epsilon: norm.epsilon,
        })
    }
}

/// A block has both members of each pair, but not a whole head to normalise.
fn can_rotate(op: &Linear, next: &RopeAndStore, cache: &Cache) -> bool {
    let (shape, matrices) = (cache.shape, &op.product.weights.matrices);
    op.output == Buffer::Qkv
        && !next.has_norms()
        && shape.cache == shape.activations
        && shape.group.head_size.is_multiple_of(64)
        && matrices.iter().all(|matrix| matrix.height.is_multiple_of(shape.group.head_size))
}
