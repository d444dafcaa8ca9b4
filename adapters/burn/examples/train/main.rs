//! Trains a transformer on a file's bytes, with Orihon's attention and with Burn's own.

mod model;

use std::error::Error;

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use model::{Sizes, Transformer};

const OWN_SOURCE: &[u8] = include_bytes!("model.rs");
const LEARNING_RATE: f64 = 3e-3;

/// Gives the two losses of each step: the fused one, and Burn's.
fn train(
    text: &[u8],
    sizes: Sizes,
    steps: usize,
    mut report: impl FnMut(usize, [f32; 2]),
) -> Result<(), Box<dyn Error>> {
    let windows = Vec::from_iter(text.windows(sizes.length + 1));
    if windows.is_empty() {
        return Err(format!("the text needs more than {} bytes", sizes.length).into());
    }
    let device = Device::default().autodiff();
    device.seed(0);
    let start = Transformer::new(sizes, &device)?;
    let mut runs = [true, false].map(|fused| (fused, start.clone(), AdamConfig::new().init()));
    for step in 0..steps {
        let rows = (0..sizes.batch)
            .flat_map(|row| windows[(step * sizes.batch + row) * 7919 % windows.len()]);
        let bytes = Vec::from_iter(rows.map(|&byte| i32::from(byte)));
        let batch =
            Tensor::from_data(TensorData::new(bytes, [sizes.batch, sizes.length + 1]), &device);
        let mut losses = [0.0; 2];
        for ((fused, model, optimizer), noted) in runs.iter_mut().zip(&mut losses) {
            let loss = model.loss(batch.clone(), *fused)?;
            let gradients = GradientsParams::from_grads(loss.backward(), model);
            *model = optimizer.step(LEARNING_RATE, model.clone(), gradients);
            *noted = loss.into_scalar();
        }
        report(step, losses);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let text = match std::env::args().nth(1) {
        Some(path) => {
            std::fs::read(&path).map_err(|cause| format!("cannot read {path}: {cause}"))?
        }
        None => OWN_SOURCE.into(),
    };
    println!("step   fused  Burn's");
    let sizes = Sizes { layers: 2, heads: 2, width: 128, length: 256, batch: 4 };
    train(&text, sizes, 201, |step, [fused, plain]| {
        if step % 20 == 0 {
            println!("{step:4}{fused:8.4}{plain:8.4}");
        }
    })
}

#[test]
fn the_loss_falls_as_it_does_with_burns_attention() {
    let (sizes, mut losses) =
        (Sizes { layers: 2, heads: 2, width: 16, length: 24, batch: 2 }, Vec::new());
    train(OWN_SOURCE, sizes, 30, |_, both| losses.push(both)).unwrap();
    assert!(losses[29][0] < losses[0][0] - 0.5, "{losses:?}");
    assert!(losses.iter().all(|[fused, plain]| (fused - plain).abs() < 1e-3), "{losses:?}");
}
