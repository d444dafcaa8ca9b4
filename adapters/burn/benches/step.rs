//! A training step's attention, forward and backward, through the adapter and through Burn's own.
//!
//! `cargo bench --bench step -- [cpu|cuda|wgpu] [TYPE] [HEAD_SIZE]`, with that feature. The two take
//! turns.

use std::error::Error;
use std::time::Instant;

use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Device, Distribution, Tensor};
use orihon_burn::{Options, attention};

const LENGTH: usize = 4096;
const ROUNDS: usize = 7;
/// Burn tunes its kernels in these.
const WARM_ROUNDS: usize = 3;

fn seconds(inputs: &[Tensor<4>; 4], fused: bool, steps: usize) -> Result<f64, Box<dyn Error>> {
    let (device, start) = (inputs[0].device(), Instant::now());
    for _ in 0..steps {
        let [q, k, v, weights] = inputs.clone();
        let output = if fused {
            attention(q, k, v, Options::new().causal())?
        } else {
            let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
            burn::tensor::module::attention(q, k, v, None, None, causal)
        };
        let _gradients = (output * weights).sum().backward();
        device.sync()?;
    }
    Ok(start.elapsed().as_secs_f64() / steps as f64)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let (name, wanted) = (words.next().unwrap_or("cpu".into()), Vec::from_iter(words));
    let (device, dtypes, heads, steps): (_, &[_], _, _) = match name.as_str() {
        "cpu" => (Device::flex(), &[DType::F32], 4, 1),
        #[cfg(feature = "cuda")]
        "cuda" => (Device::cuda(0), &[DType::BF16, DType::F32], 16, 5),
        #[cfg(feature = "wgpu")]
        "wgpu" => (
            orihon_burn::wgpu_device(Device::wgpu_options().init_with_setup()?)?,
            &[DType::F32],
            8,
            1,
        ),
        other => return Err(format!("this build has no device {other}").into()),
    };
    let device = device.autodiff();
    let mut rows = Vec::from_iter(dtypes.iter().flat_map(|&dtype| [(dtype, 64), (dtype, 128)]));
    rows.retain(|(dtype, size)| {
        wanted.iter().all(|word| word == dtype.name() || *word == size.to_string())
    });
    if rows.is_empty() {
        return Err(format!("{name} has no row {}", wanted.join(" ")).into());
    }
    for (dtype, size) in rows {
        let shape = [1, heads, LENGTH, size];
        let inputs = [true, true, true, false].map(|is_input| {
            Tensor::random(shape, Distribution::Normal(0.0, 1.0), (&device, dtype))
                .set_require_grad(is_input)
        });
        let mut rounds = Vec::new();
        for round in 0..WARM_ROUNDS + ROUNDS {
            let time = |fused| {
                let seconds = seconds(&inputs, fused, steps)?;
                // On a GPU the tuning takes minutes.
                if round < WARM_ROUNDS {
                    eprintln!("warming {}: {seconds:.4} s", if fused { "ours" } else { "Burn's" });
                }
                Ok::<_, Box<dyn Error>>(seconds)
            };
            rounds.push([time(true)?, time(false)?]);
        }
        let rounds = &rounds[WARM_ROUNDS..];
        let [fused, plain] = [0, 1].map(|side| 1e3 * median(rounds.iter().map(|own| own[side])));
        let ratio = median(rounds.iter().map(|[fused, plain]| plain / fused));
        println!(
            "{} {shape:?}: {fused:.2} ms against Burn's {plain:.2}, {ratio:.2} times as fast",
            dtype.name()
        );
    }
    Ok(())
}
