//! The backward pass.
//!
//! A task takes a key head of a sequence whole, and gets all three gradients from one pass over its
//! scores. If that is too much for one thread, some tasks take its keys and others its queries, which
//! computes the scores twice. Every sum is one chain in a fixed order, so both give the same bits.

mod kernel;
mod product;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use kernel::{KEYS, Kernel, Scratch};

use super::pool::PerThread;
use super::rows::Disjoint;
use super::simd::Simd;
use super::{CpuLibrary, numbers};
use crate::Result;
use crate::backend::library::{Backward, MAX_BACKWARD_SIZE};
use crate::ops::attention::{Batch, Gradients, Operands, Sequence, Variant};

/// Of a task that takes only queries. They pay for packing the keys.
const TASK_TOKENS: usize = 256;
/// The products for each pair of query and key: in one task, and in two.
const PRODUCTS: [usize; 2] = [5, 7];

pub struct CpuBackward<S> {
    library: Arc<CpuLibrary<S>>,
    variant: Variant,
    tasks: Vec<Task>,
    scratch: PerThread<Scratch>,
    /// By token and head: the dot product of the output and its gradient.
    shares: Vec<f32>,
}

#[derive(Clone)]
struct Task {
    sequence: Sequence,
    /// Of queries. They share their key head.
    heads: Range<usize>,
    tokens: Range<usize>,
    /// It starts at a multiple of [`KEYS`].
    keys: Range<usize>,
    sums_queries: bool,
    /// With the values.
    sums_keys: bool,
}

impl Task {
    /// About how many pairs of query and key it has.
    fn cost(&self, variant: &Variant) -> usize {
        let blocks = self.keys.clone().step_by(KEYS).map(|first| {
            let seeing = variant.seeing(&self.sequence, first..first + KEYS);
            let tokens = seeing.start.max(self.tokens.start)..seeing.end.min(self.tokens.end);
            tokens.len() * KEYS.min(self.keys.end - first)
        });
        self.heads.len().saturating_mul(blocks.sum())
    }

    fn split(&self, variant: &Variant) -> impl Iterator<Item = Self> {
        let pieces =
            |all: usize, size| (0..all).step_by(size).map(move |at| at..all.min(at + size));
        let of_keys = pieces(self.sequence.keys, KEYS).map(|keys| Self {
            keys,
            sums_queries: false,
            ..self.clone()
        });
        let tokens = (TASK_TOKENS / self.heads.len()).max(1);
        let of_queries = pieces(self.sequence.tokens, tokens).map(|tokens| {
            let keys = variant.visible(&self.sequence, tokens.clone());
            Self {
                tokens,
                keys: keys.start / KEYS * KEYS..keys.end,
                sums_keys: false,
                ..self.clone()
            }
        });
        of_keys.chain(of_queries)
    }
}

fn divide(variant: &Variant, batch: &Batch, threads: usize) -> Vec<Task> {
    let whole = batch.all().flat_map(|&sequence| {
        (0..variant.query_heads).step_by(variant.sharing()).map(move |first| Task {
            sequence,
            heads: first..first + variant.sharing(),
            tokens: 0..sequence.tokens,
            keys: 0..sequence.keys,
            sums_queries: true,
            sums_keys: true,
        })
    });
    let share = whole.clone().map(|task| task.cost(variant)).sum::<usize>() / threads;
    let mut tasks = Vec::new();
    for task in whole {
        if task.cost(variant) * PRODUCTS[0] > share * PRODUCTS[1] {
            tasks.extend(task.split(variant));
        } else {
            tasks.push(task);
        }
    }
    tasks.sort_by_cached_key(|task| Reverse(task.cost(variant)));
    tasks
}

impl<S: Simd> CpuBackward<S> {
    pub(super) fn new(library: Arc<CpuLibrary<S>>, variant: &Variant) -> Result<Self> {
        let scratch = library.with_pool(|pool| PerThread::new(pool, || Scratch::new(variant)))?;
        Ok(Self { library, variant: *variant, tasks: Vec::new(), scratch, shares: Vec::new() })
    }

    /// # Safety
    /// As for [`Backward::run`].
    unsafe fn find_shares(&mut self, operands: &Operands, gradients: &Gradients) -> Result<()> {
        let ([_, rows, heads, size], simd) = (operands.output.shape, self.library.simd);
        let shares = Disjoint::new(&mut self.shares);
        self.library.each_row(&operands.output, |at @ [batch, row, head]| {
            let mut pair = [[0.0; MAX_BACKWARD_SIZE]; 2];
            for (view, numbers) in [&operands.output, &gradients.output].into_iter().zip(&mut pair)
            {
                // SAFETY: the caller's promise.
                unsafe { numbers::read(simd, view, at, 0, &mut numbers[..size]) };
            }
            let products = pair[0].iter().zip(&pair[1][..size]).map(|(a, b)| f64::from(a * b));
            let index = (batch * rows + row) * heads + head;
            // SAFETY: each row is visited once.
            unsafe { shares.part(index..index + 1)[0] = products.sum::<f64>() as f32 };
        })
    }
}

impl<S: Simd> Backward for CpuBackward<S> {
    fn update(&mut self, batch: &Batch) -> Result<()> {
        self.tasks = divide(&self.variant, batch, self.library.threads);
        let summing = self.tasks.iter().filter(|task| task.sums_queries);
        let rows = summing.map(|task| task.tokens.len() * task.heads.len()).max().unwrap_or(0);
        (0..self.library.threads).for_each(|thread| self.scratch.get(thread).grow(rows));
        let tokens: usize = batch.all().map(|sequence| sequence.tokens).sum();
        self.shares.resize(tokens * self.variant.query_heads, 0.0);
        Ok(())
    }

    fn kernels(&self) -> String {
        let is_split = self.tasks.iter().any(|task| !task.sums_keys);
        format!("blocks of keys ({}){}", S::NAME, if is_split { ", in two passes" } else { "" })
    }

    unsafe fn run(&mut self, operands: &Operands, gradients: &Gradients) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.find_shares(operands, gradients) }?;
        let Self { library, variant, tasks, scratch, shares } = self;
        // SAFETY: the caller's promise, and the tasks write each row of a gradient once.
        let kernel = unsafe { Kernel::new(library.simd, variant, (operands, gradients), shares) };
        library.with_pool(|pool| {
            pool.run(tasks.len(), |task, thread| {
                kernel.run(&tasks[task], &mut scratch.get(thread))
            });
            if let Some((sinks, gradient)) = operands.sinks.zip(gradients.sinks) {
                pool.run(variant.query_heads, |head, _| kernel.sum_sink(head, [sinks, gradient]));
            }
        })
    }
}
