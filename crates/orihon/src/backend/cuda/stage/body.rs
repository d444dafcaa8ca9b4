//! The ops before the head or the pool, in the order of their launches.

use super::attention::{self, Attend, Attention};
use super::buffers::Buffers;
use super::cache::Cache;
use super::design::{Design, Loading};
use super::embedding::Embed;
use super::experts::{Experts, Room, Router};
use super::fusion::{self, SplitNorms};
use super::gates::Gates;
use super::kernel::Spec;
use super::linear::{Outline, Product};
use super::multiplier::Multiplier;
use super::normalise::Normalise;
use super::per_head::PerHead;
use super::preparation::{Rows, Treatment};
use super::product::{Epilogue, FUSED_ROWS};
use super::recur::{self, Recur};
use super::rope::{self, RopeAndStore};
use super::upload::{Upload, Uploaded};
use super::weights::Weights;
use crate::Result;
use crate::backend::cuda::attention::Work;
use crate::device::cuda::{Address, DeviceBuffer, Stream};
use crate::ops::{self, Buffer, Op, Step};

pub struct Body {
    ops: Vec<Compiled>,
    /// By cache group. A recurrent one has none.
    attention: Vec<Option<Attention>>,
    split_norms: SplitNorms,
    room: Room,
    /// Between the kernels of a recurrent layer.
    mixed: DeviceBuffer,
}

enum Compiled {
    Embed(Embed),
    Linear(Linear),
    Router(Router),
    Normalise(Normalise),
    PerHead(PerHead),
    Experts(Box<Experts>),
    RopeAndStore(RopeAndStore),
    Attend(Attend),
    Recur(Recur),
}

struct Linear {
    product: Box<Product>,
    input: Buffer,
    output: Buffer,
    /// The layer's input, where that multiplies the results.
    gates: Option<Gates>,
}

/// All that the body's launches depend on. Places are offsets in the step's upload.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Plan {
    /// With padding.
    pub rows: usize,
    /// The place of their number without it.
    live: usize,
    /// Whether each sequence has one row.
    decodes: bool,
    /// The place of each table's inputs.
    lookups: Vec<usize>,
    groups: Vec<GroupPlan>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum GroupPlan {
    Keys { slots: usize, works: [Work; 2] },
    State(recur::Plan),
}

impl Compiled {
    fn specs(design: Design, op: &Op) -> Vec<Spec> {
        match op {
            Op::Embed(_) => vec![Embed::spec(design)],
            Op::Linear(op) if op.is_router() => Router::specs().into(),
            Op::Linear(ops::Linear { epilogue: ops::Epilogue::GateLayerInput(..), .. }) => {
                vec![Gates::spec(design, Buffer::PerLayer)]
            }
            Op::Normalise(op) => Vec::from_iter(Treatment::of_norm(design, op).spec()),
            Op::PerHead(_) => PerHead::specs(design).into(),
            Op::Experts(op) => Experts::specs(design, op).into(),
            Op::Attend(op) if op.gated => vec![Gates::spec(design, Buffer::Qkv)],
            Op::Recur(op) => Recur::specs(design, op),
            _ => Vec::new(),
        }
    }

    /// Of op number `index`.
    fn new(loading: Loading, index: usize, op: &Op) -> Result<Option<Self>> {
        Ok(Some(match op {
            Op::Embed(op) => Self::Embed(Embed::new(loading, index, op)),
            Op::Linear(op) if op.is_router() => Self::Router(Router::new(loading, op)?),
            Op::Linear(op) => Self::Linear(Linear {
                product: Product::new(loading, Outline::of_linear(loading.design, op))?.into(),
                input: op.input,
                output: op.output,
                gates: match op.epilogue {
                    ops::Epilogue::GateLayerInput(_, column) => {
                        Some(Gates::new(loading, index, Buffer::PerLayer, column))
                    }
                    _ => None,
                },
            }),
            Op::Normalise(op) => Self::Normalise(Normalise::new(loading, op)?),
            Op::PerHead(op) => Self::PerHead(PerHead::new(loading, op)),
            Op::Experts(op) => Self::Experts(Experts::new(loading, index, op)?.into()),
            Op::RopeAndStore(op) => Self::RopeAndStore(RopeAndStore::new(loading, index, op)?),
            Op::Attend(op) => Self::Attend(Attend::new(loading, index, op)?),
            Op::Recur(op) => Self::Recur(Recur::new(loading, op)?),
            Op::Head(_) | Op::Pool(_) => return Ok(None),
        }))
    }

    /// The address after its weights.
    fn end(&self) -> Address {
        match self {
            Self::Embed(op) => op.table.end,
            Self::Linear(op) => op.product.weights.end,
            Self::Router(op) => op.weights.end,
            Self::PerHead(op) => op.weights.end,
            Self::Experts(op) => op.end(),
            Self::Normalise(_) | Self::RopeAndStore(_) | Self::Attend(_) | Self::Recur(_) => 0,
        }
    }
}

impl Plan {
    /// The place of a group's slots, and its attention's work.
    fn keys(&self, group: usize) -> (usize, [Work; 2]) {
        let GroupPlan::Keys { slots, works } = self.groups[group] else {
            unreachable!("it has keys")
        };
        (slots, works)
    }
}

impl Body {
    /// Those of its products are among the multiplier's.
    pub fn specs(design: Design) -> Vec<Spec> {
        let of_groups = design.shapes.iter().filter(|shape| shape.has_keys()).flat_map(|shape| {
            let paths = attention::route(shape, design.setting).paths.into_iter();
            paths.flat_map(|path| path.specs()).chain([RopeAndStore::spec(shape)])
        });
        design
            .program
            .ops
            .iter()
            .flat_map(|op| Compiled::specs(design, op))
            .chain(of_groups)
            .collect()
    }

    pub fn bytes(design: Design) -> usize {
        let keyed = design.shapes.iter().filter(|shape| shape.has_keys());
        let of_groups = keyed.map(|shape| Attention::bytes(shape, design.setting));
        let sizes = SplitNorms::sizes(design).into_iter().chain(Room::sizes(design));
        sizes.chain(of_groups).sum::<usize>() + Recur::bytes(design)
    }

    pub fn new(loading: Loading) -> Result<Self> {
        let Design { program, shapes, .. } = loading.design;
        let ops =
            program.ops.iter().enumerate().map(|(index, op)| Compiled::new(loading, index, op));
        let attention = shapes
            .iter()
            .map(|shape| shape.has_keys().then(|| Attention::new(loading, shape)).transpose());
        Ok(Self {
            ops: ops.filter_map(Result::transpose).collect::<Result<_>>()?,
            attention: attention.collect::<Result<_>>()?,
            split_norms: SplitNorms::new(loading)?,
            room: Room::new(loading)?,
            mixed: DeviceBuffer::new(loading.gpu, Recur::bytes(loading.design))?,
        })
    }

    /// Describes the step in `upload`. If it `recurs`, the plan depends only on `rows`.
    pub fn plan(&self, step: &Step, rows: usize, recurs: bool, upload: &mut Upload) -> Plan {
        let live = upload.place([step.rows() as u32]);
        let lookups = Vec::from_iter(self.ops.iter().filter_map(|op| match op {
            Compiled::Embed(op) => Some(op.plan(step, rows, upload)),
            _ => None,
        }));
        let of_group = |(index, attention): (usize, &Option<Attention>)| match attention {
            Some(attention) => GroupPlan::Keys {
                slots: upload.place(rope::slots(step, index).take(rows)),
                works: attention.plan(step, index, recurs.then_some(rows), upload),
            },
            None => GroupPlan::State(recur::plan(step, index, (rows, recurs), upload)),
        };
        let groups = self.attention.iter().enumerate().map(of_group).collect();
        Plan { rows, live, decodes: step.rows() == step.entries.len(), lookups, groups }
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
        let slots = |op: &RopeAndStore| upload.records(plan.keys(op.cache.group).0);
        let (mut ops, mut lookups, rows) =
            (self.ops.iter().peekable(), plan.lookups.iter(), plan.rows);
        let mut begun = None;
        while let Some(op) = ops.next() {
            weights.wait_for(stream, op.end())?;
            // SAFETY: the caller's promise.
            unsafe {
                match op {
                    Compiled::Linear(op @ Linear { product, .. }) => {
                        let mut results = product.results(buffers.of(op.output), rows);
                        results.norm = begun.take().unwrap_or_default();
                        match ops
                            .peek()
                            .filter(|_| rows <= FUSED_ROWS && multiplier.can_fuse(product))
                        {
                            Some(Compiled::Linear(next))
                                if (op.output, next.input) == (Buffer::Hidden, Buffer::Hidden)
                                    && multiplier.can_fuse(&next.product) =>
                            {
                                begun = self.split_norms.between(product, &next.product);
                                if let Some(norm) = begun {
                                    (results.epilogue, results.norm) =
                                        (Epilogue::AddAndWeigh, norm);
                                }
                            }
                            Some(Compiled::RopeAndStore(next)) if plan.decodes => {
                                let cache = &caches[next.cache.group];
                                if next.is_plain && fusion::can_rotate(product, &cache.shape) {
                                    results = results.rotated(next.rotation(cache, slots(next)));
                                    ops.next();
                                }
                            }
                            _ => {}
                        }
                        let inputs = Rows::first(buffers.of(op.input), rows);
                        multiplier.multiply(stream, buffers, product, inputs, results)?;
                        let shape = [rows, results.width as usize];
                        op.gates
                            .iter()
                            .try_for_each(|own| own.launch(stream, buffers, op.output, shape))
                    }
                    Compiled::Embed(op) => {
                        let inputs = upload.records(*lookups.next().expect("each table has one"));
                        op.launch(stream, buffers, inputs, rows)
                    }
                    Compiled::Router(op) => op.launch(stream, buffers, rows),
                    Compiled::Normalise(op) => op.launch(stream, buffers, rows),
                    Compiled::PerHead(op) => op.launch(stream, buffers, rows),
                    Compiled::Experts(op) => {
                        let live = upload.records(plan.live);
                        op.launch(stream, (multiplier, buffers, &self.room), live, rows)
                    }
                    Compiled::RopeAndStore(op) => {
                        op.launch(stream, (buffers, &mut caches[op.cache.group]), slots(op), rows)
                    }
                    Compiled::Attend(op) => {
                        let group = op.cache.group;
                        let own = self.attention[group].as_ref().expect("it has keys");
                        let work = (upload, plan.keys(group).1);
                        own.launch(stream, op, (buffers, &caches[group]), work, rows)
                    }
                    Compiled::Recur(op) => {
                        let group = op.cache.group;
                        let GroupPlan::State(own) = plan.groups[group] else {
                            unreachable!("it has states")
                        };
                        op.launch(
                            stream,
                            (buffers, self.mixed.address(), &caches[group]),
                            upload,
                            own,
                        )
                    }
                }
            }?;
        }
        Ok(())
    }
}
