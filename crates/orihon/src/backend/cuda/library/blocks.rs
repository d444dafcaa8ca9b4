//! Copies blocks on the device, and between it and the host.

use super::{CudaLibrary, THREADS, starts_aligned};
use crate::Result;
use crate::backend::staging;
use crate::device::cuda::{Address, PinnedBuffer};
use crate::lock::lock;
use crate::ops::attention::{Place, View};

/// For one launch.
pub const MAX_CACHES: usize = 128;
pub const MAX_BLOCKS: usize = 128;
/// What a thread copies before another is worth starting.
const THREAD_BYTES: usize = 64;

#[repr(C)]
struct Arguments {
    caches: [[Address; 2]; MAX_CACHES],
    blocks: [[u32; 2]; MAX_BLOCKS],
    strides: [[u64; 3]; 2],
    slots: u32,
    heads: u32,
    row_bytes: u32,
    shares: u32,
    aligned: u32,
}

/// # Safety
/// As for `Library::copy_blocks`.
pub unsafe fn copy(library: &CudaLibrary, caches: &[[View; 2]], blocks: &[[u32; 2]]) -> Result<()> {
    let (mut within, crossing): (Vec<_>, Vec<_>) =
        caches.iter().partition(|pair| pair.iter().all(|view| view.place == Place::Cuda));
    let layout =
        |pair: &[View; 2]| pair.map(|v| (v.strides, v.shape[1], v.shape[2], v.row_bytes()));
    within.sort_by_key(layout);
    // SAFETY: the caller's promise.
    unsafe {
        for alike in within.chunk_by(|a, b| layout(a) == layout(b)) {
            alike.chunks(MAX_CACHES).try_for_each(|caches| launch(library, caches, blocks))?;
        }
        crossing.iter().try_for_each(|pair| cross(library, pair, blocks))
    }
}

/// # Safety
/// The caches have one layout and these blocks, and the device can reach them.
unsafe fn launch(library: &CudaLibrary, caches: &[[View; 2]], blocks: &[[u32; 2]]) -> Result<()> {
    let ([_, slots, heads, _], row_bytes) = (caches[0][0].shape, caches[0][0].row_bytes());
    let shares = (slots * heads * row_bytes).div_ceil(THREADS * THREAD_BYTES).min(1024);
    let aligned = row_bytes.is_multiple_of(16) && caches.as_flattened().iter().all(starts_aligned);
    let addresses = |index| caches.get(index).map(|pair: &[View; 2]| pair.map(|view| view.address));
    for blocks in blocks.chunks(MAX_BLOCKS) {
        let arguments = Arguments {
            caches: std::array::from_fn(|index| addresses(index).unwrap_or_default()),
            blocks: std::array::from_fn(|index| blocks.get(index).copied().unwrap_or_default()),
            strides: caches[0].map(|view| [0, 1, 2].map(|axis| view.strides[axis] as u64)),
            slots: slots as u32,
            heads: heads as u32,
            row_bytes: row_bytes as u32,
            shares: shares as u32,
            aligned: aligned.into(),
        };
        let grid = [blocks.len() * shares, caches.len()];
        // SAFETY: the caller's promise.
        unsafe { library.copy_blocks.launch(&library.stream, grid, &arguments) }?;
    }
    Ok(())
}

/// Takes blocks through pinned memory, which both the kernel and the host can reach.
///
/// # Safety
/// The caches have these blocks.
unsafe fn cross(library: &CudaLibrary, [from, to]: &[View; 2], blocks: &[[u32; 2]]) -> Result<()> {
    let block_bytes = staging::block_bytes(from);
    let mut kept = lock(&library.staging);
    let pinned = match kept.take().filter(|pinned| pinned.bytes().len() >= block_bytes) {
        Some(pinned) => kept.insert(pinned),
        None => kept.insert(PinnedBuffer::new(&library.gpu, block_bytes.max(staging::BYTES))?),
    };
    let room = pinned.bytes().len() / block_bytes;
    let address = pinned.bytes_mut().as_mut_ptr().expose_provenance();
    let staged = staging::view(from, room, address);
    for blocks in blocks.chunks(room) {
        for (pair, blocks) in
            [[*from, staged], [staged, *to]].into_iter().zip(staging::halves(blocks))
        {
            // SAFETY: the caller's promise. The lock and the wait keep others from the staging.
            unsafe {
                if pair.iter().all(|view| view.place == Place::Host) {
                    blocks.iter().for_each(|&blocks| pair[0].copy_block(&pair[1], blocks));
                } else {
                    launch(library, &[pair], &blocks).and(library.stream.synchronise())?;
                }
            }
        }
    }
    Ok(())
}
