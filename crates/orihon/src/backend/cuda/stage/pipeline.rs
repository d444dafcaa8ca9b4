//! A program on the GPU, and the launches that run one step of it.

use std::sync::Arc;

use super::blas::{self, Blas};
use super::body::{self, Body};
use super::buffers::{self, Buffers};
use super::cache::Cache;
use super::design::{Design, Loading};
use super::head::{self, Head, Picks};
use super::kernel::Spec;
use super::multiplier::Multiplier;
use super::pooling::Pool;
use super::upload::{Records, Upload, Uploaded};
use super::weights::Weights;
use crate::Result;
use crate::device::cuda::{Address, Stream};
use crate::ops::{Output, Step};

pub struct Pipeline {
    pub buffers: Buffers,
    pub head: Option<Head>,
    pub pool: Option<Pool>,
    body: Body,
    multiplier: Multiplier,
}

/// All that a step's launches depend on. Steps with equal plans can replay one graph.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Plan {
    /// Whether such plans recur often enough to be worth a graph.
    pub recurs: bool,
    body: body::Plan,
    picks: Picks,
    pooled: Records,
    lists_offset: usize,
}

impl Pipeline {
    /// Every kernel that a step may launch.
    pub fn specs(design: Design) -> Vec<Spec> {
        let pool = design.program.pool().map(|op| Pool::specs(design, op)).unwrap_or_default();
        let head = Vec::from_iter(design.program.head().map(|_| head::spec()));
        [Multiplier::specs(design), Body::specs(design), head, pool].concat()
    }

    /// Of its buffers.
    pub fn bytes(design: Design) -> usize {
        blas::WORKSPACE_BYTES
            + Multiplier::bytes(design)
            + Buffers::bytes(design)
            + Body::bytes(design)
            + design.program.head().map_or(0, Head::bytes)
            + design.program.pool().map_or(0, |_| Pool::bytes(design))
    }

    pub fn new(loading: Loading, blas: &Arc<blas::Handle>) -> Result<Self> {
        let program = loading.design.program;
        Ok(Self {
            buffers: Buffers::new(loading)?,
            head: program.head().map(|op| Head::new(loading, op)).transpose()?,
            pool: program.pool().map(|op| Pool::new(loading, op)).transpose()?,
            body: Body::new(loading)?,
            multiplier: Multiplier::new(loading, Blas::new(loading.gpu, blas.clone())?)?,
        })
    }

    /// Puts the step's description in `upload`.
    pub fn plan(&self, step: &Step, upload: &mut Upload) -> Plan {
        let rows = buffers::bucket(step.rows());
        let recurs = step.entries.iter().all(|entry| {
            entry.rows() == 1 && (entry.picks().len() == 1 || entry.output == Output::Hidden)
        });
        upload.clear();
        let (body, picks) = (self.body.plan(step, rows, recurs, upload), head::plan(step, upload));
        let pooled = self.pool.as_ref().map(|pool| pool.plan(step, upload)).unwrap_or_default();
        Plan { recurs, body, picks, pooled, lists_offset: upload.lists_offset() }
    }

    /// All but the head of a step with masks.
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
        let Self { buffers, multiplier, body, head, pool } = self;
        let upload = Uploaded { start, lists_offset: plan.lists_offset };
        // SAFETY: the caller's promise; the buffers were sized for this program.
        unsafe {
            body.launch(stream, (multiplier, buffers), (upload, &plan.body), (weights, caches))?;
            weights.wait_for_all(stream)?;
            match (head, pool) {
                (Some(head), _) if !plan.picks.have_masks => {
                    head.launch(stream, (multiplier, buffers), (upload, 0), plan.picks)
                }
                (_, Some(pool)) => {
                    pool.launch(stream, buffers, (upload, plan.pooled), plan.body.rows)
                }
                _ => Ok(()),
            }
        }
    }

    /// # Safety
    /// The last launch was that of this plan, and its upload is intact. When the stream gets here,
    /// `masks` holds its masks.
    pub unsafe fn launch_head(
        &mut self,
        stream: &Stream,
        (start, plan): (Address, &Plan),
        masks: Address,
    ) -> Result<()> {
        let Self { buffers, multiplier, head: Some(head), .. } = self else { return Ok(()) };
        let upload = Uploaded { start, lists_offset: plan.lists_offset };
        // SAFETY: the caller's promise.
        unsafe { head.launch(stream, (multiplier, buffers), (upload, masks), plan.picks) }
    }
}
