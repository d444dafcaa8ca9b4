//! The number formats that a user can choose.

use std::fmt;
use std::str::FromStr;

use crate::ops::Element;
use crate::ops::quant::Quant;
use crate::{Error, Result};

/// The number format of the key-value cache. Parses from `f16`, `bf16`, `f32`, `fp8` or `q8_0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvType(pub(super) Element);

impl KvType {
    /// Half precision, the default on the CPU and on wgpu.
    pub const F16: Self = Self(Element::F16);
    /// The range of `f32`, with less precision than `f16`.
    pub const BF16: Self = Self(Element::Bf16);
    /// Full precision at twice the size, on the CPU and on wgpu.
    pub const F32: Self = Self(Element::F32);
    /// The 8-bit float e4m3, at half the size. CUDA calibrates its scales at loading, and wgpu lacks it.
    pub const FP8: Self = Self(Element::Fp8);
    /// Bytes with a scale for each 32, at little over half the size, on the CPU only.
    pub const Q8_0: Self = Self(Element::Quant(Quant::Q8_0));
}

/// A format to which weights are quantised as they load. Parses from `fp8`, `q8_0`, `q4_0` or
/// `q4_k`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quantization(pub(super) Element);

impl Quantization {
    /// The 8-bit float e4m3 with a scale for each row, in the layers. The CPU widens it to bf16.
    pub const FP8: Self = Self(Element::Fp8);
    /// 8.5 bits for each weight.
    pub const Q8_0: Self = Self(Element::Quant(Quant::Q8_0));
    /// 4.5 bits for each weight.
    pub const Q4_0: Self = Self(Element::Quant(Quant::Q4_0));
    /// The size of `Q4_0`, and closer to the original.
    pub const Q4_K: Self = Self(Element::Quant(Quant::Q4K));
}

impl FromStr for KvType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        one_of("cache type", text, &[Self::F16, Self::BF16, Self::F32, Self::FP8, Self::Q8_0])
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        one_of("quantisation", text, &[Self::FP8, Self::Q8_0, Self::Q4_0, Self::Q4_K])
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn one_of<T: Copy + ToString>(what: &str, text: &str, known: &[T]) -> Result<T> {
    let names: Vec<_> = known.iter().map(T::to_string).collect();
    let found = names.iter().position(|name| name.eq_ignore_ascii_case(text));
    let unknown =
        || Error::invalid(format!("unknown {what} {text:?}: use one of {}", names.join(", ")));
    found.map(|index| known[index]).ok_or_else(unknown)
}
