//! A program on the GPU, and the launches that run one step of it.

use std::sync::Arc;

use super::blas::{self, Blas};
use super::body::{self, Body};
use super::buffers::{self, Buffers};
use super::cache::{Cache, Shape};
use super::head::{self, Head, Picks};
use super::kernel::{Kernels, Spec};
use super::linear::{Multiplier, Product, Stacked};
use super::placement::Placement;
use super::upload::{Upload, Uploaded};
use super::weights::Weights;
use super::{Setting, attention};
use crate::Result;
use crate::device::cuda::{Address, Gpu, Stream};
use crate::ops::{Entry, Input, Program, Step};

pub struct Pipeline {
    pub buffers: Buffers,
    pub head: Option<Head>,
    embedding: Option<Stacked>,
    body: Body,
    multiplier: Multiplier,
}

/// All that a step's launches depend on. Steps with equal plans can replay one graph.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Plan {
    /// Whether such plans recur often enough to be worth a graph.
    pub recurs: bool,
    inputs: usize,
    body: body::Plan,
    picks: Picks,
    lists_offset: usize,
}

/// Every kernel that a step of a program with these cache groups launches.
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
    specs.push(head::spec());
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
            + Buffers::sizes(program, setting.target).iter().sum::<usize>()
            + Body::sizes(program).iter().sum::<usize>()
            + scratch.sum::<usize>()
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
        let head = program.head().zip(program.ops.last()).map(|(head, op)| {
            Head::new(gpu, stream, kernels, head, Product::new(stream, kernels, op, weights)?)
        });
        let embedding = |table| Stacked::new(weights, std::slice::from_ref(table));
        let device = (gpu, kernels, Blas::new(gpu, blas.clone())?);
        Ok(Self {
            buffers: Buffers::new(gpu, program, setting.target)?,
            head: head.transpose()?,
            embedding: program.embedding().map(embedding),
            body: Body::new((gpu, stream, kernels), setting, program, weights, caches)?,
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
        let (body, picks) = (self.body.plan(step, rows, recurs, upload), head::plan(step, upload));
        Plan { recurs, inputs, body, picks, lists_offset: upload.lists_offset() }
    }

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
        let Self { buffers, multiplier, body, .. } = self;
        let upload = Uploaded { start, lists_offset: plan.lists_offset };
        // SAFETY: the caller's promise; the buffers were sized for this program.
        unsafe {
            if let Some(table) = &self.embedding {
                weights.wait_for(stream, table.end)?;
                let inputs = (upload.records(plan.inputs), plan.body.rows);
                multiplier.embed(stream, buffers, table, inputs)?;
            }
            body.launch(stream, (multiplier, buffers), (upload, &plan.body), (weights, caches))?;
            weights.wait_for_all(stream)?;
            self.head
                .iter()
                .try_for_each(|head| head.launch(stream, (multiplier, buffers), upload, plan.picks))
        }
    }
}
