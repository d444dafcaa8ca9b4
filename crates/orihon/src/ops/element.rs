//! The number formats in which weights and caches are stored.

use std::fmt;

use half::{bf16, f16};

use super::fp8;
use super::quant::Quant;

/// A number format. Values are stored little-endian.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    F16,
    Bf16,
    /// e4m3, with scales that its user keeps. No matrix of a program has this element.
    Fp8,
    Quant(Quant),
}

impl Element {
    /// How many values are stored together. A row is a whole number of such blocks.
    pub fn block_values(self) -> usize {
        if let Self::Quant(quant) = self { quant.format().values } else { 1 }
    }

    /// The size of `count` values, which are whole blocks.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
            Self::Fp8 => count,
            Self::Quant(quant) => count / quant.format().values * quant.format().bytes,
        }
    }

    /// Widens `bytes`, which need no alignment, into `values`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        match self {
            Self::F32 => decode_each(bytes, values, f32::from_le_bytes),
            Self::F16 => decode_each(bytes, values, |b| f16::from_le_bytes(b).to_f32()),
            Self::Bf16 => decode_each(bytes, values, |b| bf16::from_le_bytes(b).to_f32()),
            Self::Fp8 => decode_each(bytes, values, |[code]| fp8::decode(code)),
            Self::Quant(quant) => quant.decode(bytes, values),
        }
    }

    /// Stores `values` as closely as this format can.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        match self {
            Self::F32 => encode_each(values, bytes, f32::to_le_bytes),
            Self::F16 => encode_each(values, bytes, |v| f16::from_f32(v).to_le_bytes()),
            Self::Bf16 => encode_each(values, bytes, |v| bf16::from_f32(v).to_le_bytes()),
            Self::Fp8 => encode_each(values, bytes, |v| [fp8::encode(v)]),
            Self::Quant(quant) => quant.encode(values, bytes),
        }
    }
}

fn decode_each<const N: usize>(bytes: &[u8], values: &mut [f32], one: impl Fn([u8; N]) -> f32) {
    for (value, stored) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = one(*stored);
    }
}

fn encode_each<const N: usize>(values: &[f32], bytes: &mut [u8], one: impl Fn(f32) -> [u8; N]) {
    for (stored, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *stored = one(*value);
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Quant(quant) => quant.format().name,
        })
    }
}
