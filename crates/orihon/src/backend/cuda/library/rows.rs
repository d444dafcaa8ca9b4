//! Launches the kernels of `rows.cu`.

use std::sync::Arc;

use super::super::growing::Growing;
use super::super::kernel::Strided;
use super::{CudaLibrary, THREADS, starts_aligned};
use crate::Result;
use crate::backend::library::{Direction, MAX_PARTS, Slots};
use crate::device::cuda::Address;
use crate::ops::attention::{self, View};

/// For each multiprocessor. Larger work is taken in rounds.
const MAX_BLOCKS: usize = 32;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Typed {
    rows: Strided,
    data_type: u32,
    scale: f32,
    columns: u32,
    aligned: u32,
}

#[repr(C)]
struct Transfer {
    tokens: Typed,
    cache: Typed,
    slots: Address,
    shape: [u32; 4],
    block_size: u32,
    gathers: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part {
    output: Typed,
    log_sums: Strided,
}

#[repr(C)]
struct Merge {
    parts: [Part; MAX_PARTS],
    whole: Part,
    shape: [u32; 4],
    count: u32,
}

#[repr(C)]
struct Largest {
    numbers: Typed,
    bits: Address,
    shape: [u32; 4],
}

impl Typed {
    fn of(view: &View) -> Self {
        Self {
            rows: Strided::rows(view),
            data_type: view.data_type as u32,
            scale: view.scale,
            columns: view.shape[3] as u32,
            aligned: (starts_aligned(view) && view.shape[3].is_multiple_of(8)).into(),
        }
    }
}

/// The shape of `view` for a kernel, and the grid that covers it.
fn spread(library: &CudaLibrary, view: &View) -> ([u32; 4], [usize; 2]) {
    let threads =
        view.shape[..3].iter().fold(view.shape[3].div_ceil(8), |n, m| m.saturating_mul(n));
    let blocks = threads.div_ceil(THREADS).min(MAX_BLOCKS * library.target.multiprocessors);
    (view.shape.map(|length| length as u32), [blocks, 1])
}

pub struct CudaSlots {
    library: Arc<CudaLibrary>,
    slots: Growing,
    count: usize,
}

impl CudaSlots {
    pub fn new(library: Arc<CudaLibrary>) -> Self {
        Self { library, slots: Growing::default(), count: 0 }
    }
}

impl Slots for CudaSlots {
    fn update(&mut self, slots: &[u32]) -> Result<bool> {
        let CudaLibrary { gpu, stream, .. } = &*self.library;
        let _entered = gpu.enter()?;
        stream.refuse_in_capture("setting slots")?;
        let stayed = self.slots.fit(gpu, size_of_val(slots))?;
        self.slots.0.iter().try_for_each(|to| stream.send(to, bytemuck::cast_slice(slots)))?;
        Ok(std::mem::replace(&mut self.count, slots.len()) == slots.len() && stayed)
    }

    unsafe fn transfer(&self, rows: &View, cache: &View, direction: Direction) -> Result<()> {
        let (library, _entered) = (&*self.library, self.library.gpu.enter()?);
        let (shape, grid) = spread(library, rows);
        let arguments = Transfer {
            tokens: Typed::of(rows),
            cache: Typed::of(cache),
            slots: self.slots.address(),
            shape,
            block_size: cache.shape[1] as u32,
            gathers: (direction == Direction::Gather).into(),
        };
        // SAFETY: the caller's promise.
        unsafe { library.transfer.launch(&library.stream, grid, &arguments) }
    }
}

/// # Safety
/// As for `Library::merge`.
pub unsafe fn merge(
    library: &CudaLibrary,
    parts: &[attention::Part],
    output: &View,
    log_sums: Option<&View>,
) -> Result<()> {
    let part = |output, log_sums: Option<&View>| Part {
        output: Typed::of(output),
        log_sums: log_sums.map(Strided::rows).unwrap_or_default(),
    };
    let nth =
        |index| parts.get(index).map(|p: &attention::Part| part(&p.output, Some(&p.log_sums)));
    let (shape, grid) = spread(library, output);
    let arguments = Merge {
        parts: std::array::from_fn(|index| nth(index).unwrap_or_default()),
        whole: part(output, log_sums),
        shape,
        count: parts.len() as u32,
    };
    // SAFETY: the caller's promise.
    unsafe { library.merge.launch(&library.stream, grid, &arguments) }
}

/// # Safety
/// As for `Library::largest`.
pub unsafe fn largest(library: &CudaLibrary, numbers: &View) -> Result<f32> {
    let (bits, (shape, grid)) = (library.stream.buffer_of(&[0u32])?, spread(library, numbers));
    let arguments = Largest { numbers: Typed::of(numbers), bits: bits.address(), shape };
    // SAFETY: the caller's promise.
    unsafe { library.largest.launch(&library.stream, grid, &arguments) }?;
    Ok(library.stream.read(&bits)?[0])
}
