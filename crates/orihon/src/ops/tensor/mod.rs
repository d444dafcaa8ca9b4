//! A weight matrix that has not been read yet.

mod packed;
mod scaled;
mod staged;
mod views;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

pub use packed::{Packed, Packing};
use staged::Staging;
pub use views::paired_place;

use super::quant::Quant;
use super::{Element, random};
use crate::{Error, Result};

/// A row-major matrix. A vector is one row. Backends read it in pieces into their own layout.
#[derive(Debug)]
pub struct Tensor {
    pub name: String,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub source: Source,
}

/// Where a tensor's values come from.
#[derive(Debug)]
pub enum Source {
    /// Read, not mapped: a mapping would count twice in the resident size, and would turn a file
    /// that shrinks into a signal instead of an error.
    File {
        file: Arc<File>,
        path: PathBuf,
        offset: u64,
        /// Whether other parts of the file are still being written, which changes nothing here.
        is_filling: bool,
    },
    /// Value `i` is `deviation * random::bell(seed, i)`, so that a device can make it in place.
    Random {
        seed: u64,
        deviation: f32,
    },
    /// Random codes under fixed scales, which are far quicker to make than fitted ones.
    RandomCodes {
        quant: Quant,
        seed: u64,
        deviation: f32,
    },
    /// The values of a tensor of the same shape, in another format.
    Converted(Arc<Tensor>),
    /// Row `i` is row `order[i]` of a tensor of the same format.
    Selected {
        stored: Arc<Tensor>,
        order: Vec<usize>,
    },
    Transposed {
        stored: Arc<Tensor>,
        staging: Staging<Vec<u8>>,
    },
    /// Two tensors of bytes. See [`Tensor::mxfp4`].
    Mxfp4 {
        codes: Arc<Tensor>,
        exponents: Arc<Tensor>,
    },
    /// Codes in e4m3, and a scale for each `tile` of so many rows and columns. The element is bf16.
    Fp8 {
        codes: Arc<Tensor>,
        scales: Arc<Tensor>,
        tile: [usize; 2],
    },
    /// A tensor of the same shape, as e4m3 codes of `value / scale`. A row's scale is its largest
    /// magnitude over 448, and at least `f32::MIN_POSITIVE`. The element is bf16.
    RoundedToFp8(Arc<Tensor>),
    /// Integers in words. The element is [`Packed::quant`].
    Packed(Box<Packed>),
}

impl Tensor {
    pub fn row_bytes(&self) -> usize {
        self.element.bytes(self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// Equal for tensors that read the same, and different once their file has been written.
    pub fn identity(&self) -> String {
        let source = match &self.source {
            Source::File { file, path, offset, is_filling } => {
                let metadata = file.metadata().ok();
                #[cfg(unix)]
                let path = metadata.as_ref().ok_or(path).map(|metadata| {
                    use std::os::unix::fs::MetadataExt;
                    (metadata.dev(), metadata.ino())
                });
                format!(
                    "{path:?} {offset} {:?}",
                    metadata.filter(|_| !is_filling).map(|m| (m.len(), m.modified().ok()))
                )
            }
            Source::Random { seed, deviation } => format!("random {seed} {deviation}"),
            Source::RandomCodes { seed, deviation, .. } => format!("codes {seed} {deviation}"),
            Source::Fp8 { codes, scales, tile } => {
                format!("{} by {tile:?} times {}", codes.identity(), scales.identity())
            }
            Source::RoundedToFp8(original) => format!("fp8 of {}", original.identity()),
            Source::Packed(packed) => packed.identity(),
            Source::Converted(original) => original.identity(),
            Source::Selected { stored, order } => {
                let order = blake3::hash(bytemuck::cast_slice(order));
                format!("rows {order} of {}", stored.identity())
            }
            Source::Transposed { stored, .. } => format!("transposed {}", stored.identity()),
            Source::Mxfp4 { codes, exponents } => {
                format!("{} times {}", codes.identity(), exponents.identity())
            }
        };
        format!("{} {}x{} of {source}", self.element, self.rows, self.columns)
    }

    /// Fills `bytes` with the stored form of `rows`.
    pub fn read_rows(&self, rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        assert!(rows.end <= self.rows && bytes.len() == rows.len() * self.row_bytes());
        match &self.source {
            Source::File { file, path, offset, .. } => {
                read_at(file, offset + (rows.start * self.row_bytes()) as u64, bytes).map_err(|e| {
                    let (path, name) = (path.display(), &self.name);
                    Error::checkpoint(format!("{path}: cannot read tensor {name}: {e}"))
                })
            }
            Source::Random { seed, deviation } => {
                let mut values = vec![0.0; self.columns];
                for (row, stored) in rows.zip(bytes.chunks_exact_mut(self.row_bytes())) {
                    for (value, index) in values.iter_mut().zip((row * self.columns) as u64..) {
                        *value = deviation * random::bell(*seed, index);
                    }
                    self.element.encode(&values, stored);
                }
                Ok(())
            }
            Source::RandomCodes { quant, seed, deviation } => {
                quant.fill_random(*seed, *deviation, rows, bytes);
                Ok(())
            }
            Source::Fp8 { .. } | Source::RoundedToFp8(_) => self.read_widened(rows, bytes),
            Source::Packed(packed) => packed.read(self, rows, bytes),
            Source::Converted(original) => {
                let mut stored = vec![0; rows.len() * original.row_bytes()];
                original.read_rows(rows, &mut stored)?;
                let (from, mut values) =
                    (stored.chunks_exact(original.row_bytes()), vec![0.0; self.columns]);
                for (from, to) in from.zip(bytes.chunks_exact_mut(self.row_bytes())) {
                    original.element.decode(from, &mut values);
                    self.element.encode(&values, to);
                }
                Ok(())
            }
            Source::Selected { stored, order } => stored.read_selected(&order[rows], bytes),
            Source::Transposed { stored, staging } => {
                self.read_transposed((stored, staging), &Vec::from_iter(rows), bytes)
            }
            Source::Mxfp4 { codes, exponents } => {
                views::read_mxfp4([codes, exponents], rows, bytes)
            }
        }
    }

    /// This tensor in `element`, whose blocks divide its rows. It is converted as it is read,
    /// but a random one is drawn afresh if `element` is quantised.
    pub fn converted(self: &Arc<Self>, element: Element) -> Arc<Self> {
        if element == self.element {
            return self.clone();
        }
        let source = match (&self.source, element) {
            (&Source::Random { seed, deviation }, Element::Quant(quant)) => {
                Source::RandomCodes { quant, seed, deviation }
            }
            _ => Source::Converted(self.clone()),
        };
        let name = self.name.clone();
        Arc::new(Self { name, element, rows: self.rows, columns: self.columns, source })
    }

    /// What [`Linear::input_order`](super::Linear::input_order) has to be for this matrix.
    pub fn input_order(&self) -> Option<&[u32]> {
        match &self.source {
            Source::Packed(packed) => packed.order.as_deref(),
            Source::Selected { stored, .. } => stored.input_order(),
            _ => None,
        }
    }

    /// Every value, widened. Meant for vectors and small matrices.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        self.rows_to_f32(0..self.rows)
    }

    fn rows_to_f32(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut bytes = vec![0; rows.len() * self.row_bytes()];
        let mut values = vec![0.0; rows.len() * self.columns];
        self.read_rows(rows, &mut bytes)?;
        self.element.decode(&bytes, &mut values);
        Ok(values)
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_read(&mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}
