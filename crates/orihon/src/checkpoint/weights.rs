//! A checkpoint's tensors, each handed out once and only in the shape that is expected of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use safetensors::Dtype;

use super::document::file_fault;
use super::weights_file::WeightsFile;
use crate::ops::{Element, Source, Tensor, paired_place, random};
use crate::{Error, Result};

const RANDOM_DEVIATION: f32 = 0.02;

pub enum Weights {
    Stored {
        /// The file that lists the tensors.
        listing: PathBuf,
        /// Those not taken yet, by their names in the files.
        tensors: BTreeMap<String, Stored>,
        dialect: Dialect,
        /// See [`skim`](Weights::skim).
        skims: bool,
    },
    /// Has whatever is asked for: random matrices, and vectors of ones.
    Random { seed: u64 },
}

/// The terms of a file format.
pub struct Dialect {
    /// What gives the model's sizes, for messages.
    pub config: &'static str,
    /// The format's name for one of transformers' tensors, if it has one.
    pub stored_name: fn(&str) -> Option<String>,
}

/// A tensor that is known to lie inside its file.
#[derive(Clone)]
pub struct Stored {
    /// The type's name and the remedy, if it is not one of ours. That matters only if it is used.
    pub element: Result<Element, String>,
    /// Its type in a safetensors file.
    pub dtype: Option<Dtype>,
    pub shape: Vec<usize>,
    pub file: Arc<WeightsFile>,
    pub offset: u64,
    pub arrangement: Arrangement,
}

impl Stored {
    pub fn fault(&self, name: &str, problem: impl Display) -> Error {
        file_fault(&self.file.path, format!("tensor {name} {problem}"))
    }

    pub fn supported_element(&self, name: &str) -> Result<Element> {
        self.element.clone().map_err(|other| self.fault(name, format!("has type {other}")))
    }
}

/// How a stored tensor differs from transformers'.
#[derive(Clone, Copy)]
pub enum Arrangement {
    Plain,
    /// The rows are in the order of [`paired_place`], in heads of this size.
    Paired(usize),
    /// All queries come first, then all keys, then all values. transformers has them by head.
    Sorted(usize),
    /// If it is a matrix.
    Transposed,
    /// If it is a vector, this gives transformers' values.
    Changed(fn(f32) -> f32),
}

impl Arrangement {
    /// Where it keeps one of transformers' `rows`.
    fn place(self, row: usize, rows: usize) -> usize {
        match self {
            Self::Paired(size) => paired_place(row, size),
            Self::Sorted(size) => {
                row / size % 3 * (rows / 3) + row / (3 * size) * size + row % size
            }
            _ => row,
        }
    }
}

impl Weights {
    pub(super) fn stored(
        listing: PathBuf,
        tensors: BTreeMap<String, Stored>,
        dialect: Dialect,
    ) -> Self {
        Self::Stored { listing, tensors, dialect, skims: false }
    }

    /// While it skims, tensors are taken only for their shapes, and their values may be anything.
    pub fn skim(&mut self, only_shapes: bool) {
        if let Self::Stored { skims, .. } = self {
            *skims = only_shapes;
        }
    }

    pub fn skims(&self) -> bool {
        matches!(self, Self::Stored { skims: true, .. })
    }

    /// Equal for the same files, wherever they are. No tensor has been taken yet.
    pub(super) fn digests(&self) -> Result<BTreeSet<String>> {
        match self {
            Self::Stored { tensors, .. } => {
                let files = BTreeMap::from_iter(
                    tensors.values().map(|stored| (&stored.file.path, &stored.file)),
                );
                files.values().map(|file| file.sha256()).collect()
            }
            Self::Random { seed } => Ok([seed.to_string()].into()),
        }
    }

    /// Whether a file holds this tensor, and it was not taken yet.
    pub fn stores(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    pub(super) fn peek(&self, name: &str) -> Option<&Stored> {
        let Self::Stored { tensors, dialect, .. } = self else { return None };
        tensors.get(&(dialect.stored_name)(name)?)
    }

    pub fn fault(&self, name: &str, problem: impl Display) -> Error {
        match self {
            Self::Stored { listing, .. } => file_fault(listing, format!("tensor {name} {problem}")),
            Self::Random { .. } => Error::checkpoint(format!("tensor {name} {problem}")),
        }
    }

    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Arc<Tensor>> {
        let module = name.trim_end_matches(".weight");
        let packed = ["qweight", "weight_packed"].map(|part| format!("{module}.{part}"));
        let in_fp8 = self.peek(name).is_some_and(|stored| stored.dtype == Some(Dtype::F8_E4M3));
        let packed = packed.iter().find(|packed| self.stores(packed)).map(String::as_str);
        if let Some(name) = packed.or(in_fp8.then_some(name)) {
            let problem = "is quantised, which needs a quantization_config in config.json that \
                says how (ModelOpt's hf_quant_config.json is not read), and is supported only \
                within the layers";
            return Err(self.fault(name, problem));
        }
        self.tensor(name, &[rows, columns])
    }

    /// Values of any shape, as rows of the last axis.
    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Arc<Tensor>> {
        let arrangement = self.arrangement(name);
        if let (Arrangement::Transposed, &[rows, columns]) = (arrangement, shape) {
            return Ok(Arc::new(self.floats(name, &[columns, rows])?).transposed());
        }
        let stored = Arc::new(self.floats(name, shape)?);
        Ok(match arrangement {
            Arrangement::Paired(_) | Arrangement::Sorted(_) => {
                stored.select((0..stored.rows).map(|row| arrangement.place(row, stored.rows)))
            }
            _ => stored,
        })
    }

    fn arrangement(&self, name: &str) -> Arrangement {
        self.peek(name).map_or(Arrangement::Plain, |stored| stored.arrangement)
    }

    /// Several matrices in MXFP4, one below the other.
    pub fn mxfp4(&mut self, name: &str, [count, rows, columns]: [usize; 3]) -> Result<Arc<Tensor>> {
        let [codes, exponents] = ["blocks", "scales"].map(|part| format!("{name}_{part}"));
        if !columns.is_multiple_of(32) {
            return Err(
                self.fault(&codes, format!("has {columns} inputs, which is no multiple of 32"))
            );
        }
        let codes = self.codes(&codes, Dtype::U8, &[count, rows, columns / 32, 16])?;
        let exponents = self.codes(&exponents, Dtype::U8, &[count, rows, columns / 32])?;
        let codes = Tensor { rows: count * rows, columns: columns / 2, ..codes };
        Ok(Tensor::mxfp4(codes.into(), exponents.into()))
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<Vec<f32>> {
        if let Self::Random { .. } = self {
            return Ok(vec![1.0; length]);
        }
        let (arrangement, values) =
            (self.arrangement(name), self.floats(name, &[length])?.to_f32()?);
        let change =
            if let Arrangement::Changed(change) = arrangement { change } else { |same| same };
        Ok((0..length).map(|index| change(values[arrangement.place(index, length)])).collect())
    }

    pub(super) fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.take(name, shape, None)
    }

    /// A tensor of bytes or of 32-bit words. Its element only gives their size.
    pub(super) fn codes(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.take(name, shape, Some(dtype))
    }

    /// A vector of I32 or I64.
    pub(super) fn integers(&mut self, name: &str, length: usize) -> Result<Vec<i64>> {
        let is_wide = self.peek(name).is_some_and(|stored| stored.dtype == Some(Dtype::I64));
        let (dtype, size) = if is_wide { (Dtype::I64, 8) } else { (Dtype::I32, 4) };
        let stored = self.codes(name, dtype, &[length])?;
        let mut bytes = vec![0; length * size];
        let as_bytes = Tensor { element: Element::Fp8, columns: bytes.len(), ..stored };
        as_bytes.read_rows(0..1, &mut bytes)?;
        Ok(match is_wide {
            true => bytes.as_chunks().0.iter().map(|&b| i64::from_le_bytes(b)).collect(),
            false => bytes.as_chunks().0.iter().map(|&b| i32::from_le_bytes(b).into()).collect(),
        })
    }

    /// Drops the tensors that are `unwanted`, and names the first.
    pub(super) fn discard(&mut self, unwanted: impl Fn(&str) -> bool) -> Option<String> {
        let Self::Stored { tensors, .. } = self else { return None };
        let first = tensors.keys().find(|name| unwanted(name)).cloned();
        tensors.retain(|name, _| !unwanted(name));
        first
    }

    /// Refuses a tensor that was neither taken nor is `spare`: it belongs to a feature we missed.
    pub fn finish(self, spare: impl Fn(&str) -> bool) -> Result<()> {
        let Self::Stored { tensors, dialect, .. } = self else { return Ok(()) };
        tensors.iter().find(|(name, _)| !spare(name)).map_or(Ok(()), |(name, stored)| {
            let problem = format!("has no place in the model that {} describes", dialect.config);
            Err(stored.fault(name, problem))
        })
    }

    /// The tensor as it is stored. `codes` is its type, unless it holds values.
    fn take(&mut self, name: &str, expected: &[usize], codes: Option<Dtype>) -> Result<Tensor> {
        let (&columns, outer) = expected.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().product();
        match self {
            Self::Stored { listing, tensors, dialect, skims } => {
                let name = (dialect.stored_name)(name).unwrap_or_else(|| name.into());
                let missing = || file_fault(listing, format!("tensor {name} is missing"));
                let stored = tensors.remove(&name).ok_or_else(missing)?;
                let Stored { dtype, ref shape, ref file, offset, .. } = stored;
                let element = match codes.zip(dtype) {
                    None => stored.supported_element(&name)?,
                    Some((wanted, found)) if wanted != found => {
                        return Err(stored.fault(&name, format!("has type {found}, not {wanted}")));
                    }
                    Some((Dtype::F8_E4M3 | Dtype::U8, _)) => Element::Fp8,
                    Some(_) => Element::F32,
                };
                if shape != expected {
                    let problem =
                        format!("is {shape:?}, but {} implies {expected:?}", dialect.config);
                    return Err(stored.fault(&name, problem));
                }
                let tensor = Tensor { name, element, rows, columns, source: file.source(offset) };
                if !*skims {
                    let bytes = dtype
                        .map_or_else(|| tensor.bytes(), |kind| rows * columns * kind.bitsize() / 8);
                    file.fetch(offset, bytes as u64)?;
                }
                Ok(tensor)
            }
            // Seeded by name, so that a tensor is the same whichever others are loaded.
            Self::Random { seed } => {
                let seed = name.bytes().fold(*seed, |seed, byte| random::bits(seed, byte.into()));
                let source = Source::Random { seed, deviation: RANDOM_DEVIATION };
                let (name, element) = (name.into(), Element::Bf16);
                Ok(Tensor { name, element, rows, columns, source })
            }
        }
    }
}
