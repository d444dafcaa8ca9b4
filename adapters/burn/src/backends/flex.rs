//! Burn's CPU backend.

use std::sync::Mutex;

use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Shape, bf16, f16};
use orihon::attention::{Context, Tensor, TensorMut};
use orihon::internal::Plans;

use super::{Lender, Work, all, lock};
use crate::Result;
use crate::problem::data_type;

static PLANS: Mutex<Option<Plans>> = Mutex::new(None);

impl Lender for Flex {
    fn lend<const N: usize>(
        inputs: Vec<FlexTensor>,
        outputs: [(Shape, DType); N],
        work: impl Work<N>,
    ) -> Result<[FlexTensor; N]> {
        let inputs = Vec::from_iter(inputs.into_iter().map(|input| {
            let layout = input.layout();
            let is_readable = layout.has_positive_strides() && layout.has_contiguous_inner();
            if is_readable { input } else { input.to_contiguous() }
        }));
        let mut outputs = outputs.map(|(shape, dtype)| FlexTensor::zeros(shape, dtype));
        let views = inputs.iter().map(view).collect::<Result<Vec<_>>>()?;
        let written = all(outputs.each_mut().map(view_mut))?;
        match &mut *lock(&PLANS) {
            Some(plans) => work(plans, &views, written),
            none => work(none.insert(Plans::new(Context::cpu(threads())?)), &views, written),
        }?;
        Ok(outputs)
    }
}

/// As Burn's own threads, for which zero means the default too.
fn threads() -> Option<usize> {
    std::env::var("RAYON_NUM_THREADS").ok()?.parse().ok().filter(|count| *count > 0)
}

fn view(tensor: &FlexTensor) -> Result<Tensor<'_>> {
    let (layout, data_type) = (tensor.layout(), data_type("an input", tensor.dtype())?);
    let bytes = tensor.bytes().get(layout.start_offset() * data_type.bytes()..).unwrap_or_default();
    let strides = Vec::from_iter(layout.strides().iter().map(|stride| stride.unsigned_abs()));
    Ok(Tensor::from_bytes(data_type, bytes, layout.shape()).strides(&strides))
}

fn view_mut(tensor: &mut FlexTensor) -> Result<TensorMut<'_>> {
    let (shape, data_type) = (tensor.shape(), data_type("an output", tensor.dtype())?);
    let bytes = match tensor.dtype() {
        DType::F16 => bytemuck::cast_slice_mut(tensor.storage_mut::<f16>()),
        DType::BF16 => bytemuck::cast_slice_mut(tensor.storage_mut::<bf16>()),
        _ => bytemuck::cast_slice_mut(tensor.storage_mut::<f32>()),
    };
    Ok(TensorMut::from_bytes(data_type, bytes, &shape))
}
