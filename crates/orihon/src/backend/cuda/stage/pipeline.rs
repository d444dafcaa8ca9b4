//! A program on the GPU, and the launches that run one step of it.

use std::sync::Arc;

use super::attention::{self, Attention};
use super::blas::{self, Blas};
use super::buffers::{self, Buffers};
use super::cache::{self, Cache, RopeAndStore, Shape};
use super::head::{self, Head, Picks};
use super::kernel::{Kernels, Spec};
use super::linear::{Linear, Multiplier, Product, Stacked};
use super::placement::Placement;
use super::upload::{Upload, Uploaded};
use super::weights::Weights;
use super::{Setting, reading};
use crate::backend::cuda::attention::Work;
use crate::device::cuda::{Address, Gpu, Stream};
use crate::ops::{Attend, Buffer, Entry, Input, Op, Program, Step};
use crate::{Error, Result};

const MAX_HEAD_SIZE: usize = 256;

pub struct Pipeline {
    pub buffers: Buffers,
    pub head: Option<Head>,
    embedding: Option<Stacked>,
    body: Vec<Compiled>,
    /// By cache group.
    attention: Vec<Attention>,
    multiplier: Multiplier,
}

enum Compiled {
    Linear(Linear),
    RopeAndStore(RopeAndStore),
    Attend(Attend),
}

/// All that a step's launches depend on. Steps with equal plans can replay one graph.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Plan {
    /// Whether such plans recur often enough to be worth a graph.
    pub recurs: bool,
    /// With padding.
    rows: usize,
    inputs: usize,
    /// Each group's slots and items.
    groups: Vec<(usize, [Work; 2])>,
    picks: Picks,
    lists_offset: usize,
}

/// Every kernel that a program with these cache groups launches.
pub fn specs(
    program: &Program,
    placement: &Placement,
    shapes: &[Shape],
    setting: Setting,
) -> Vec<Spec> {
    let of_group = |shape: &Shape| {
        let paths = attention::route(shape, setting).paths.into_iter();
        paths.flat_map(|path| path.specs()).chain([shape.store_spec()])
    };
    let mut specs = Multiplier::specs(program, placement, setting);
    specs.extend([reading::spec(placement.element), head::spec()]);
    specs.extend(shapes.iter().flat_map(of_group));
    specs
}

impl Pipeline {
    /// Of its buffers.
    pub fn bytes(
        program: &Program,
        placement: &Placement,
        shapes: &[Shape],
        setting: Setting,
    ) -> usize {
        let routes = shapes.iter().map(|shape| attention::route(shape, setting));
        let works = routes.flat_map(|route| attention::largest_work(&route));
        let scratch = works.map(|work| work.scratch_bytes + work.counter_bytes);
        blas::WORKSPACE_BYTES
            + Multiplier::bytes(program, placement, setting)
            + Buffers::sizes(program).into_iter().chain(scratch).sum::<usize>()
            + program.head().map_or(0, Head::bytes)
    }

    pub fn new(
        (gpu, stream): (&Gpu, &Stream),
        (kernels, blas): (&Kernels, &Arc<blas::Handle>),
        setting: Setting,
        program: &Program,
        weights: &Weights,
        caches: &[Cache],
    ) -> Result<Self> {
        let (mut embedding, mut body, mut head) = (None, Vec::new(), None);
        for op in &program.ops {
            let product = || Product::new(stream, kernels, op, weights);
            match op {
                Op::Embed(table) => embedding = Some(Stacked::new(weights, &[table.clone()])),
                Op::Linear(op) => body.push(Compiled::Linear(Linear::new(stream, op, product()?)?)),
                Op::RopeAndStore(op) => {
                    let rope = &program.ropes[op.rope];
                    body.push(Compiled::RopeAndStore(RopeAndStore::new(stream, op, rope)?));
                }
                Op::Attend(op) => body.push(Compiled::Attend(*op)),
                Op::Head(op) => head = Some(Head::new(gpu, stream, kernels, op, product()?)?),
            }
        }
        let attention = |cache: &Cache| {
            Attention::new(gpu, stream, kernels, attention::route(&cache.shape, setting))
        };
        let device = (gpu, kernels, Blas::new(gpu, blas.clone())?);
        Ok(Self {
            buffers: Buffers::new(gpu, program)?,
            head,
            embedding,
            body,
            attention: caches.iter().map(attention).collect::<Result<_>>()?,
            multiplier: Multiplier::new(device, program, &weights.placement, setting)?,
        })
    }

    /// Puts the step's description in `upload`.
    pub fn plan(&self, step: &Step, upload: &mut Upload) -> Plan {
        let rows = buffers::bucket(step.rows());
        let recurs = step.entries.iter().all(|entry| entry.rows() == 1 && entry.picks().len() == 1);
        let input = |entry: &Entry, row: usize| match entry.input {
            Input::Tokens(ref tokens) => tokens[row] as i32,
            Input::Sampled { entry } => -1 - entry as i32,
            Input::Hidden(_) => 0,
        };
        let inputs = step
            .entries
            .iter()
            .flat_map(|entry| (0..entry.rows()).map(move |row| input(entry, row)));
        upload.clear();
        let inputs = upload.place(inputs.chain(std::iter::repeat(0)).take(rows));
        let mut groups = Vec::new();
        for (index, attention) in self.attention.iter().enumerate() {
            let slots = upload.place(cache::slots(step, index).take(rows));
            groups.push((slots, attention.plan(step, index, recurs.then_some(rows), upload)));
        }
        let picks = head::plan(step, upload);
        Plan { recurs, rows, inputs, groups, picks, lists_offset: upload.lists_offset() }
    }

    /// Each op waits for its own weights only, so a step overlaps their return from the host.
    ///
    /// # Safety
    /// When the stream gets here, `start` holds the upload of an admitted step with this plan,
    /// whose blocks are committed. The weights have been fetched.
    pub unsafe fn launch(
        &mut self,
        stream: &Stream,
        (start, plan): (Address, &Plan),
        weights: &mut Weights,
        caches: &mut [Cache],
    ) -> Result<()> {
        let Self { buffers, multiplier, attention, .. } = self;
        let upload = Uploaded { start, lists_offset: plan.lists_offset };
        // SAFETY: the caller's promise; the buffers were sized for this program.
        unsafe {
            if let Some(table) = &self.embedding {
                weights.wait_for(stream, table.end)?;
                multiplier.embed(
                    stream,
                    buffers,
                    table,
                    (upload.records(plan.inputs), plan.rows),
                )?;
            }
            self.body.iter().try_for_each(|op| match op {
                Compiled::Linear(op) => {
                    weights.wait_for(stream, op.product.weights.end)?;
                    op.launch(stream, (multiplier, buffers), plan.rows)
                }
                Compiled::RopeAndStore(op) => {
                    let (qkv, slots) =
                        (buffers.of(Buffer::Qkv), upload.records(plan.groups[op.cache.group].0));
                    caches[op.cache.group].rope_and_store(stream, op, qkv, slots, plan.rows)
                }
                Compiled::Attend(op) => {
                    let (group, works) = (op.cache.group, plan.groups[op.cache.group].1);
                    attention[group].launch(stream, op, &caches[group], buffers, upload, works)
                }
            })?;
            weights.wait_for_all(stream)?;
            self.head
                .iter()
                .try_for_each(|head| head.launch(stream, (multiplier, buffers), upload, plan.picks))
        }
    }
}

pub fn check_support(program: &Program, setting: Setting) -> Result<()> {
    let refuse = |cause: String| Err(Error::invalid(format!("{cause}; use the CPU instead")));
    if setting.deterministic && !setting.target.on_hopper {
        return refuse("of the GPUs, only Hopper (H100, H200) gives deterministic results".into());
    }
    if let Some(matrix) = program.matrices().find(|matrix| matrix.columns % 8 != 0) {
        return refuse(format!(
            "on a GPU rows are multiples of 8, and those of {} have {}",
            matrix.name, matrix.columns
        ));
    }
    match program
        .groups
        .iter()
        .map(|g| g.head_size)
        .find(|size| size % 8 != 0 || *size > MAX_HEAD_SIZE)
    {
        Some(size) => refuse(format!(
            "on a GPU the head size is a multiple of 8 up to {MAX_HEAD_SIZE}, not {size}"
        )),
        None => Ok(()),
    }
}
