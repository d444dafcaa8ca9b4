//! The same attention in Burn's tensor ops, for backends without kernels.

use burn::Tensor;
use burn::tensor::{Bool, DType, Distribution, TensorData};
use orihon::internal::Dropout;

use crate::problem::Problem;

const LOWEST_ADDEND: f32 = -65_000.0;

pub fn attend(problem: Problem) -> Tensor<4> {
    let (scale, device) = (problem.scale(), problem.device());
    let Problem { inputs: [queries, keys, values], addends, options } = problem;
    let ([batch, heads, tokens, _], [_, kv_heads, length, _]) = (queries.dims(), keys.dims());
    let (shape, dtype) = ([batch, heads, tokens, length], queries.dtype());
    let [keys, values] = [keys, values].map(|own| {
        let size = own.dims()[3];
        own.unsqueeze_dim::<5>(2)
            .repeat_dim(2, heads / kv_heads)
            .reshape([batch, heads, length, size])
    });
    let products = queries.matmul(keys.swap_dims(2, 3));
    if shape.contains(&0) {
        return products.matmul(values);
    }
    let mut scores = products.cast(DType::F32) * scale;
    let reach = if options.causal { length as i64 - tokens as i64 } else { length as i64 };
    let mut hidden = Tensor::<2, Bool>::tril_mask([tokens, length], reach, &device).expand(shape);
    if let Some(addends) = addends {
        hidden = hidden.bool_or(addends.clone().lower_elem(LOWEST_ADDEND).expand(shape));
        scores = scores + addends.cast(DType::F32);
    }
    // A finite stand-in keeps a query that sees no key from NaN.
    let scores = scores.mask_fill(hidden.clone(), f32::MIN / 2.0);
    let mut weights = burn::tensor::activation::softmax(scores, 3).mask_fill(hidden, 0.0);
    if options.dropout > 0.0 {
        let kept = match options.seed {
            Some(seed) => {
                Tensor::from_data(kept(options.dropout, seed, shape), (&device, DType::F32))
            }
            // On the device, and so from Burn's generator.
            None => weights.random_like(Distribution::Bernoulli(1.0 - options.dropout)),
        };
        weights = weights * kept / (1.0 - options.dropout);
    }
    weights.cast(dtype).matmul(values)
}

/// The kernels' choice, made on the host.
fn kept(rate: f64, seed: u64, shape @ [_, heads, tokens, keys]: [usize; 4]) -> TensorData {
    let (dropout, mut kept) = (Dropout::new(rate as f32, seed), vec![1.0; shape.iter().product()]);
    for (row, kept) in kept.chunks_mut(keys.max(1)).enumerate() {
        dropout.apply([row / tokens / heads, row / tokens % heads, row % tokens], 0, kept);
    }
    TensorData::new(kept, shape)
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tolerance};

    use super::*;
    use crate::{Options, backends};

    #[test]
    fn it_gives_what_the_kernels_give() {
        let device = Device::flex().autodiff();
        device.seed(0);
        let random = |shape| Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), &device);
        let inputs =
            [[2, 4, 9, 8], [2, 2, 7, 8], [2, 2, 7, 5]].map(|shape| random(shape).require_grad());
        let masked =
            Options::new().mask(random([2, 1, 9, 7]).greater_elem(0.5)).bias(random([1, 4, 1, 7]));
        for options in [Options::new(), masked.causal().scale(0.3).dropout(0.4).seed(3)] {
            let problem = || Problem::new(inputs.clone(), options.clone()).unwrap();
            let [plain, fused] =
                [attend(problem()), backends::attend(problem()).unwrap()].map(|output| {
                    let gradients = output.clone().square().sum().backward();
                    let gradients = inputs.iter().map(|input| input.grad(&gradients).unwrap());
                    Vec::from_iter(gradients.chain([output]).map(Tensor::into_data))
                });
            for (plain, fused) in plain.iter().zip(&fused) {
                plain.assert_approx_eq::<f32>(fused, Tolerance::absolute(1e-4));
            }
        }
    }
}
