//! Reads a program's matrices into their places on the GPU.

use std::ops::Range;

use super::data_type;
use super::kernel::{Kernels, Spec};
use super::placement::{Placement, Stack};
use super::product::{BAND_ROWS, PANEL_BYTES, Storage};
use crate::Result;
use crate::backend::readers;
use crate::device::cuda::{Address, Gpu, PinnedBuffer, Stream};
use crate::ops::{Element, Source, Tensor};

const THREADS: usize = 256;
const PIECE_BYTES: usize = 4 << 20;

/// Whole bands of one tensor, but for its last.
struct Piece<'a> {
    storage: Storage,
    tensor: &'a Tensor,
    rows: Range<usize>,
    /// Of its codes and its scales.
    places: [Address; 2],
}

#[repr(C)]
struct RandomArguments {
    pairs: Address,
    count: u64,
    seed: u64,
    deviation: f32,
}

pub fn spec(element: Element) -> Spec {
    Spec::new(&[include_str!("weights.cu")], "fill_random", THREADS)
        .format("FORMAT", data_type(element))
}

/// # Safety
/// The placement's bytes are committed from `start` on, and nothing else touches them.
pub unsafe fn read(
    (gpu, stream): (&Gpu, &Stream),
    kernels: &Kernels,
    (placement, start): (&Placement, Address),
    threads: usize,
) -> Result<()> {
    let (element, mut pieces) = (placement.element, Vec::new());
    for stack @ Stack { storage, tensors, .. } in &placement.stacks {
        for (index, tensor) in tensors.iter().enumerate() {
            let places = |row| stack.offsets(index, row).map(|offset| start + offset as u64);
            if let Source::Random { seed, deviation } = tensor.source
                && (*storage, tensor.element) == (Storage::Wide, element)
            {
                let (pairs, count) = (places(0)[0], tensor.rows * tensor.columns / 2);
                let arguments = RandomArguments { pairs, count: count as u64, seed, deviation };
                let (kernel, grid) =
                    (&kernels.load(&[spec(element)])?[0], [count.div_ceil(THREADS), 1]);
                // SAFETY: the placement has room for the tensor there.
                unsafe { kernel.launch(stream, grid, &arguments) }?;
                continue;
            }
            let rows = (PIECE_BYTES / storage.bytes(BAND_ROWS, tensor.columns)).max(1) * BAND_ROWS;
            pieces.extend((0..tensor.rows).step_by(rows).map(|row| Piece {
                storage: *storage,
                tensor,
                rows: row..tensor.rows.min(row + rows),
                places: places(row),
            }));
        }
    }
    let room = pieces.iter().map(Piece::bytes).max().unwrap_or(0);
    readers::share_out(&pieces, threads, |claims| {
        gpu.bind()?;
        let (mut pinned, stream) = (PinnedBuffer::new(gpu, room)?, Stream::new(gpu)?);
        let mut reader = Reader { element, stored: Vec::new(), wide: Vec::new() };
        for piece in claims {
            let bytes = &mut pinned.bytes_mut()[..piece.bytes()];
            let scales = reader.read(piece, bytes)?;
            // SAFETY: the placement has room for the rows there, and the sources outlive the wait.
            let started = unsafe {
                stream.upload(piece.places[0], bytes).and_then(|()| match scales {
                    [] => Ok(()),
                    _ => stream.upload(piece.places[1], scales),
                })
            };
            started.and(stream.synchronise())?;
        }
        Ok(())
    })?;
    stream.synchronise()
}

impl Piece<'_> {
    fn bytes(&self) -> usize {
        self.storage.bytes(self.rows.len(), self.tensor.columns)
    }
}

/// One thread's buffers.
struct Reader {
    element: Element,
    stored: Vec<u8>,
    wide: Vec<f32>,
}

impl Reader {
    /// Fills `bytes` with the piece in its storage, and returns its scales.
    fn read(&mut self, piece: &Piece, bytes: &mut [u8]) -> Result<&[u8]> {
        let Piece { storage, tensor, ref rows, .. } = *piece;
        let mut read_stored = || {
            self.stored.resize(rows.len() * tensor.row_bytes(), 0);
            tensor.read_rows(rows.clone(), &mut self.stored)
        };
        match storage {
            Storage::Wide if tensor.element == self.element => {
                tensor.read_rows(rows.clone(), bytes)?;
            }
            Storage::Wide | Storage::Floats => {
                read_stored()?;
                self.wide.resize(rows.len() * tensor.columns, 0.0);
                tensor.element.decode(&self.stored, &mut self.wide);
                let element = if storage == Storage::Wide { self.element } else { Element::F32 };
                element.encode(&self.wide, bytes);
            }
            Storage::Packed(packing) => {
                read_stored()?;
                packing.pack(&self.stored, tensor.columns, bytes);
            }
            Storage::Fp8 { panel_scales } => {
                let count = if panel_scales { tensor.columns.div_ceil(PANEL_BYTES) } else { 1 };
                self.wide.resize(rows.len() * count, 0.0);
                tensor.read_fp8_rows(rows.clone(), bytes, &mut self.wide)?;
                self.stored.clear();
                for eight in self.wide.chunks_exact(8 * count) {
                    let own = if panel_scales { &eight[..count] } else { eight };
                    let padded = own.iter().chain(&[0.0; 3]).take(storage.scales(tensor.columns));
                    self.stored.extend(padded.flat_map(|scale| scale.to_le_bytes()));
                }
                return Ok(&self.stored);
            }
        }
        Ok(&[])
    }
}
