//! The adapter against attention in Candle's own ops, which runs in f32 on the CPU.

mod bad_input;
mod caches;
mod gradients;

use candle_core::{D, DType, Device, Result, Shape, Tensor};

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Exact in each of [`TYPES`].
fn numbers(shape: impl Into<Shape>, seed: usize) -> Tensor {
    let shape = shape.into();
    let number = |index: usize| ((index + 977 * seed).pow(2) % 251) as f32 / 64.0 - 2.0;
    Tensor::from_iter((0..shape.elem_count()).map(number), &Device::Cpu)
        .unwrap()
        .reshape(shape)
        .unwrap()
}

fn on(device: &Device, dtype: DType, tensor: &Tensor) -> Tensor {
    tensor.to_dtype(dtype).unwrap().to_device(device).unwrap()
}

/// One sequence of `[length, heads, head size]`, causal. `bend` gets the scores by head, query and key.
fn unfused(
    [queries, keys, values]: [&Tensor; 3],
    (scale, sinks): (f64, Option<&Tensor>),
    bend: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let ((tokens, heads, _), (length, kv_heads, _)) = (queries.dims3()?, keys.dims3()?);
    let shared =
        Tensor::from_iter((0..heads).map(|head| (head * kv_heads / heads) as u32), &Device::Cpu)?;
    let by_head = |x: &Tensor| x.transpose(0, 1)?.contiguous();
    let [keys, values] = [keys, values].map(|x| by_head(x)?.index_select(&shared, 0));
    let is_later = |at: usize| at % length + tokens > at / length + length;
    let hidden = Tensor::from_iter(
        (0..tokens * length).map(|at| if is_later(at) { -1e9f32 } else { 0.0 }),
        &Device::Cpu,
    )?;
    let scores = bend((by_head(queries)?.matmul(&keys?.t()?)? * scale)?)?;
    let mut scores = scores.broadcast_add(&hidden.reshape((tokens, length))?)?;
    if let Some(sinks) = sinks {
        scores = Tensor::cat(&[scores, sinks.reshape((heads, 1, 1))?.repeat((1, tokens, 1))?], 2)?;
    }
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.narrow(2, 0, length)?;
    weights.contiguous()?.matmul(&values?)?.transpose(0, 1)
}

#[track_caller]
fn assert_close(result: &Tensor, expected: &Tensor, dtype: DType, case: &str) {
    // Four roundings of the type. In f32, of sums in another order.
    let limit = match dtype {
        DType::BF16 => 4.0 / 256.0,
        DType::F16 => 4.0 / 2048.0,
        _ => 1e-5,
    };
    let size = |x: &Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
    let error = size(&(on(&Device::Cpu, DType::F32, result) - expected).unwrap()) / size(expected);
    assert!(error < limit, "{case}, {dtype:?}: {error}");
}

#[test]
fn the_cpu_agrees_with_candle() -> Result<()> {
    gradients::check(&Device::Cpu).and_then(|()| caches::check(&Device::Cpu))
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_agrees_with_candle() -> Result<()> {
    for device in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        gradients::check(&device).and_then(|()| caches::check(&device))?;
        let (here, there) =
            (on(&device, DType::F32, &numbers((1, 2, 1, 8), 0)), numbers((1, 2, 1, 8), 0));
        let mixed = orihon_candle::attention(&here, &here, &there, &Default::default());
        bad_input::refused(mixed, "values: expected the device");
    }
    Ok(())
}
