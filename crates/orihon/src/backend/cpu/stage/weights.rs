//! All of a program's matrices, repacked into panels in their stored precision.
//!
//! A panel interleaves sixteen rows, and the last is filled up with zeros. The matrices lie in one
//! range in the order of their use, so a step reads it from end to end.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use half::{bf16, f16};

use super::pool::{PerThread, Pool};
use super::prepared::{Job, Sums};
use super::rows::Disjoint;
use super::simd::{LANES, Simd, Stored};
use super::{floats, quantised};
use crate::Result;
use crate::backend::shared::{Hold, Matrices};
use crate::ops::quant::{Quant, Specialise};
use crate::ops::{Element, Program, Tensor};

pub struct Weights(pub Hold<()>);

/// Where each matrix of a program goes.
pub struct Placement<S> {
    matrices: Vec<(Arc<Tensor>, Matrix<S>)>,
    indices: HashMap<*const Tensor, usize>,
}

/// One packed matrix within [`Weights`].
#[derive(Clone, Copy)]
pub struct Matrix<S> {
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub routines: Routines<S>,
    offset: usize,
}

/// The code for one format of panels.
#[derive(Clone, Copy)]
pub struct Routines<S> {
    panel_bytes: usize,
    pack: fn(&[u8], &mut [u8]),
    read_row: fn(&[u8], usize, &mut [f32]),
    pub multiply: fn(S, &Job, &mut Sums),
}

impl<S: Simd> Routines<S> {
    fn new(element: Element, columns: usize) -> Self {
        match element {
            Element::F32 => Self::of_floats::<f32>(columns),
            Element::F16 => Self::of_floats::<f16>(columns),
            Element::Bf16 => Self::of_floats::<bf16>(columns),
            Element::Fp8 => unreachable!("FP8 matrices read as bf16"),
            Element::Quant(quant) => quant.specialise(OfQuant(columns, Default::default())),
        }
    }

    fn of_floats<E: Stored>(columns: usize) -> Self {
        Self {
            panel_bytes: columns * size_of::<[E; LANES]>(),
            pack: floats::pack::<E>,
            read_row: floats::read_row::<E>,
            multiply: floats::multiply::<S, E>,
        }
    }
}

/// Makes the routines for a quantised matrix of this many columns.
struct OfQuant<S>(usize, std::marker::PhantomData<S>);

impl<S: Simd> Specialise for OfQuant<S> {
    type Output = Routines<S>;

    fn run<const Q: usize>(self) -> Routines<S> {
        Routines {
            panel_bytes: quantised::Layout::of(Quant::ALL[Q]).panel_bytes(self.0),
            pack: quantised::pack::<Q>,
            read_row: quantised::read_row::<Q>,
            multiply: quantised::multiply::<S, Q>,
        }
    }
}

impl<S> Matrix<S> {
    pub fn panels(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    fn panel_range(&self, panel: usize) -> Range<usize> {
        let bytes = self.routines.panel_bytes;
        self.offset + panel * bytes..self.offset + (panel + 1) * bytes
    }

    /// Rounded up to a cache line.
    fn end(&self) -> usize {
        self.panel_range(self.panels()).start.next_multiple_of(64)
    }
}

impl<S: Simd> Placement<S> {
    pub fn new(program: &Program) -> Self {
        let mut offset = 0;
        let place = |tensor: &Arc<Tensor>| {
            let Tensor { element, rows, columns, .. } = **tensor;
            let matrix = Matrix {
                element,
                rows,
                columns,
                routines: Routines::new(element, columns),
                offset,
            };
            offset = matrix.end();
            (tensor.clone(), matrix)
        };
        let indices = program.matrices().map(Arc::as_ptr).zip(0..).collect();
        Self { matrices: program.matrices().map(place).collect(), indices }
    }

    pub fn bytes(&self) -> usize {
        self.matrices.last().map_or(0, |(_, matrix)| matrix.end())
    }

    pub fn offsets(&self) -> Matrices {
        self.matrices.iter().map(|(tensor, matrix)| (tensor.clone(), matrix.offset)).collect()
    }

    pub fn of(&self, tensor: &Arc<Tensor>) -> Matrix<S> {
        self.matrices[self.indices[&Arc::as_ptr(tensor)]].1
    }
}

impl Weights {
    /// Reads them from their files, unless another stage has.
    pub fn load<S: Simd>(&self, placement: &Placement<S>, pool: &mut Pool) -> Result<()> {
        self.0.fill(|| {
            // SAFETY: the hold keeps the memory, and nothing else touches it until it is filled.
            let bytes = unsafe { slice::from_raw_parts_mut(self.start(), self.0.0.bytes) };
            let read = Self::pack(placement, pool, bytes);
            self.0.0.check_files().and(read)
        })
    }

    fn pack<S: Simd>(placement: &Placement<S>, pool: &mut Pool, bytes: &mut [u8]) -> Result<()> {
        let packed = Disjoint::new(bytes);
        let panels: Vec<_> = (placement.matrices.iter())
            .flat_map(|placed| (0..placed.1.panels()).map(move |panel| (placed, panel)))
            .collect();
        let (buffers, failure) = (PerThread::new(pool, Vec::new), OnceLock::new());
        pool.run(panels.len(), |task, thread| {
            let ((tensor, matrix), panel) = panels[task];
            let rows = panel * LANES..tensor.rows.min((panel + 1) * LANES);
            let stored = &mut *buffers.get(thread);
            stored.resize(rows.len() * tensor.row_bytes(), 0);
            // SAFETY: each task has its own panel, and panels do not overlap.
            let destination = unsafe { packed.part(matrix.panel_range(panel)) };
            match tensor.read_rows(rows, stored) {
                Ok(()) => (matrix.routines.pack)(stored, destination),
                Err(error) => _ = failure.set(error),
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.0.start as usize)
    }

    /// They have been loaded.
    pub fn panel<S>(&self, matrix: &Matrix<S>, panel: usize) -> &[u8] {
        // SAFETY: the hold keeps the memory, which is not written once it is filled.
        &(unsafe { slice::from_raw_parts(self.start(), self.0.0.bytes) })[matrix.panel_range(panel)]
    }

    /// Widens one row, as an embedding lookup needs it.
    pub fn read_row<S>(&self, matrix: &Matrix<S>, row: usize, values: &mut [f32]) {
        (matrix.routines.read_row)(self.panel(matrix, row / LANES), row % LANES, values);
    }
}
