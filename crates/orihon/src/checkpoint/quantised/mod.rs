//! Quantised safetensors checkpoints, in which several tensors make up one matrix.

mod config;

use std::sync::Arc;

use safetensors::Dtype;

use super::Weights;
use crate::Result;
use crate::ops::{Element, Packed, Packing, Source, Tensor};

/// The side of a square of weights that share a scale.
const FP8_BLOCK: usize = 128;
/// Our smallest block of integers, which must divide every group and row.
const GROUP_UNIT: usize = 32;
/// Scales that the checkpoint's makers measured for activations and for the cache.
const CALIBRATED: [&str; 9] = [
    "input_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];

/// How the layers' matrices are stored. Any of them may also have been left in floating point.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// Without blocks, a matrix has one scale, or one for each row.
    Fp8 {
        blocks: bool,
    },
    Integers(Integers),
    /// Only gpt-oss's experts, whose tensors have names of their own.
    Mxfp4,
}

/// See [`Packed`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Integers {
    packing: Packing,
    bits: usize,
    /// `None` is a whole row.
    group: Option<usize>,
    symmetric: bool,
    /// Whether columns were grouped out of order, so that a tensor has to give each one's group.
    reordered: bool,
}

impl Scheme {
    /// The matrix of a module such as `model.layers.0.mlp.up_proj`.
    pub fn matrix(
        self,
        weights: &mut Weights,
        module: &str,
        [rows, columns]: [usize; 2],
    ) -> Result<Arc<Tensor>> {
        let name = format!("{module}.weight");
        let is_fp8 = weights.peek(&name).map(|stored| stored.dtype == Some(Dtype::F8_E4M3));
        let (element, source) = match (self, is_fp8) {
            (Self::Fp8 { blocks }, Some(true)) => {
                (Element::Bf16, fp8(weights, module, [rows, columns], blocks)?)
            }
            (Self::Integers(integers), None) => {
                let packed = integers.take(weights, module, [rows, columns])?;
                (Element::Quant(packed.quant(columns)), Source::Packed(packed.into()))
            }
            _ => return weights.matrix(&name, rows, columns),
        };
        Ok(Arc::new(Tensor { name, element, rows, columns, source }))
    }

    /// Takes the bias of zeros that AutoGPTQ gives to a module that has none.
    pub fn drop_empty_bias(self, weights: &mut Weights, module: &str, rows: usize) -> Result<()> {
        let name = &format!("{module}.bias");
        if weights.stores(name) && weights.vector(name, rows)?.iter().any(|&value| value != 0.0) {
            return Err(weights.fault(name, "is not zero, but config.json gives it no place"));
        }
        Ok(())
    }

    pub fn drop_calibration(self, weights: &mut Weights) {
        let is_calibrated =
            |name: &str| name.rsplit_once('.').is_some_and(|(_, last)| CALIBRATED.contains(&last));
        if let Some(name) = weights.discard(is_calibrated) {
            tracing::info!(
                "the stored scales of activations and the cache, such as {name}, are not used: \
                 they are measured here"
            );
        }
    }
}

fn fp8(weights: &mut Weights, module: &str, shape: [usize; 2], blocks: bool) -> Result<Source> {
    let codes = weights.codes(&format!("{module}.weight"), Dtype::F8_E4M3, &shape)?;
    // Whatever its name says, this one multiplies too.
    let inverse = format!("{module}.weight_scale_inv");
    let name = if weights.stores(&inverse) { inverse } else { format!("{module}.weight_scale") };
    let stored = weights.peek(&name).map(|stored| stored.shape.clone()).unwrap_or_default();
    let tile = match (blocks, &stored[..]) {
        (true, _) => [FP8_BLOCK; 2],
        (false, [] | [1] | [1, 1]) => shape,
        (false, _) => [1, shape[1]],
    };
    let grid @ [rows, columns] = [0, 1].map(|axis| shape[axis].div_ceil(tile[axis]));
    let is_flat = !blocks && (stored.is_empty() || stored == [rows]);
    let scales = weights.floats(&name, if is_flat { &stored } else { &grid })?;
    let scales = Tensor { rows, columns, ..scales };
    if let Some(scale) = scales.to_f32()?.iter().find(|scale| !(0.0..=f32::MAX).contains(*scale)) {
        return Err(weights.fault(&name, format!("has the impossible scale {scale}")));
    }
    Ok(Source::Fp8 { codes: codes.into(), scales: scales.into(), tile })
}

impl Integers {
    fn take(self, weights: &mut Weights, module: &str, shape: [usize; 2]) -> Result<Packed> {
        let (Self { packing, bits, symmetric, .. }, [rows, columns]) = (self, shape);
        let [codes, scales, zeros, groups] = match packing {
            Packing::Rows => ["weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"],
            Packing::Gptq { .. } | Packing::Awq => ["qweight", "scales", "qzeros", "g_idx"],
        }
        .map(|part| format!("{module}.{part}"));
        if !columns.is_multiple_of(GROUP_UNIT) {
            let problem = format!("has {columns} inputs, which is no multiple of {GROUP_UNIT}");
            return Err(weights.fault(&codes, problem));
        }
        let group = self.group.unwrap_or(columns);
        let (count, words) = (columns.div_ceil(group), |codes: usize| (codes * bits).div_ceil(32));
        let turned = |[a, b]: [usize; 2]| if packing == Packing::Rows { [a, b] } else { [b, a] };
        let of_codes = match packing {
            Packing::Awq => [words(rows), columns],
            Packing::Gptq { .. } | Packing::Rows => [rows, words(columns)],
        };
        let codes = weights.codes(&codes, Dtype::I32, &turned(of_codes))?;
        let scales = weights.floats(&scales, &turned([rows, count]))?;
        let zeros = (packing != Packing::Rows || !symmetric)
            .then(|| weights.codes(&zeros, Dtype::I32, &turned([words(rows), count])))
            .transpose()?;
        let stated = &format!("{module}.weight_shape");
        if weights.stores(stated)
            && weights.integers(stated, 2)? != shape.map(|n| n as i64)
            && !weights.skims()
        {
            return Err(weights.fault(stated, format!("is not the {shape:?} of config.json")));
        }
        let has_order = weights.stores(&groups) || (self.reordered && count > 1);
        let order = if has_order { column_order(weights, &groups, columns, group)? } else { None };
        let staging = Default::default();
        Ok(Packed { packing, bits, group, symmetric, codes, zeros, scales, order, staging })
    }
}

/// The columns sorted by the group that tensor `name` gives to each, unless they are so already.
fn column_order(
    weights: &mut Weights,
    name: &str,
    columns: usize,
    group: usize,
) -> Result<Option<Vec<u32>>> {
    let group_of = weights.integers(name, columns)?;
    if weights.skims() {
        return Ok(None);
    }
    let mut order = Vec::from_iter(0..columns as u32);
    order.sort_by_key(|&column| group_of[column as usize]);
    if (0..columns).any(|place| group_of[order[place] as usize] != (place / group) as i64) {
        return Err(weights.fault(name, format!("does not put {group} columns in each group")));
    }
    Ok((!order.is_sorted()).then_some(order))
}
