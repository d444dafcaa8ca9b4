//! Dropout as a program sees it, and what a backward pass refuses.

use orihon::attention::DataType::{Bf16, F16, F32};
use orihon::attention::{Attention, Backward, Batch, Gradients, Operands, Plan, Tensor, TensorMut};

use super::{context, refused, refused_untouched};

const SIDE: usize = 256;

/// By token and key. All scores are equal, and each key's value is a column of its own.
fn weights(rate: f32, seed: u64) -> Vec<f32> {
    let identity = Vec::from_iter((0..SIDE * SIDE).map(|at| f32::from(at / SIDE == at % SIDE)));
    let (zeros, mut output, shape) =
        (vec![0.0; SIDE * SIDE], vec![0.0; SIDE * SIDE], &[SIDE, 1, SIDE]);
    let attention = Attention::new(F32, 1, 1, SIDE).dropout(rate);
    let [zeros, values] = [&zeros, &identity].map(|numbers| Tensor::new(numbers, shape));
    let operands = Operands::new(zeros, zeros, values, TensorMut::new(&mut output, shape));
    let mut plan = Plan::new(&context(), &attention, &Batch::dense(1, SIDE, SIDE)).unwrap();
    plan.run(operands.seed(seed)).map(|()| output).unwrap()
}

#[test]
fn dropout_has_its_rate_and_scales_what_it_keeps() {
    for rate in [0.0, 0.001, 0.1, 0.5, 0.95] {
        let (weights, count) = (weights(rate, 5), (SIDE * SIDE) as f32);
        let kept = Vec::from_iter(weights.iter().filter(|weight| **weight != 0.0));
        let (expected, deviation) = (count * (1.0 - rate), (count * rate * (1.0 - rate)).sqrt());
        assert!((kept.len() as f32 - expected).abs() <= 4.0 * deviation, "{rate}: {}", kept.len());
        assert!(
            kept.iter().all(|weight| (*weight * SIDE as f32 * (1.0 - rate) - 1.0).abs() < 1e-6)
        );
    }
}

#[test]
fn a_seed_keeps_its_choice_of_weights() {
    let choice =
        |seed| weights(0.5, seed)[..32].iter().fold(0, |all, w| all << 1 | u32::from(*w > 0.0));
    assert_eq!([0, 1, u64::MAX].map(choice), [0xf977_0e59, 0xb5de_513b, 0x6ff7_cf8d]);
}

#[test]
fn dropout_needs_a_rate_below_one_and_a_seed() {
    let (plain, batch) = (Attention::new(F32, 1, 1, 4), Batch::dense(1, 2, 2));
    for rate in [1.0, -0.1, 7.0, f32::NAN] {
        refused(Plan::new(&context(), &plain.clone().dropout(rate), &batch), "dropout must be");
    }
    let mut plan = Plan::new(&context(), &plain.dropout(0.1), &batch).unwrap();
    let input = Tensor::new(&[0.0; 8], &[2, 1, 4]);
    refused_untouched("seed: dropout needs one", |output| {
        plan.run(Operands::new(input, input, input, TensorMut::new(output, &[2, 1, 4])))
    });
}

#[test]
fn attention_without_a_backward_pass_is_refused_by_name() {
    let (plain, dense) = (Attention::new(F16, 2, 1, 64), Batch::dense(1, 2, 2));
    for (attention, batch, cause) in [
        (Attention::latent(F16, 2, 64, 16, 0.1), &dense, "latent attention"),
        (plain.clone().allow_fp8(), &dense, "`allow_fp8`"),
        (plain.clone().kv_type(Bf16), &dense, "the queries' f16, not bf16"),
        (plain.clone().value_size(257), &dense, "up to 256 columns, not 257"),
        (plain.clone(), &Batch::padded(2, 2, [1]), "a dense or a ragged batch"),
        (plain.clone(), &Batch::paged(16, [(1, 1, [0])]), "a dense or a ragged batch"),
    ] {
        refused(Backward::new(&context(), &attention, batch), cause);
    }
}

#[test]
fn gradients_that_do_not_fit_are_refused_by_name() {
    let (attention, shape) = (Attention::new(F32, 1, 1, 4), [2, 1, 4]);
    let mut backward = Backward::new(&context(), &attention, &Batch::dense(1, 2, 2)).unwrap();
    let input = Tensor::new(&[0.0; 8], &shape);
    for cause in [
        "log_sums: a backward pass needs",
        "the output's gradient: expected the shape",
        "the keys' gradient: expected the shape",
        "the values' gradient: the strides make its numbers overlap",
        "the sinks' gradient: given, but",
        "the plan has no batch",
    ] {
        let is = |part| cause.contains(part);
        if is("no batch") {
            refused(backward.update(&Batch::padded(2, 2, [1])), "dense");
        }
        refused_untouched(cause, |room| {
            let [queries, keys, values, sinks, ..] = room.as_chunks_mut::<8>().0 else { panic!() };
            let gradients = Gradients::new(
                TensorMut::new(queries, &shape),
                TensorMut::new(keys, if is("keys") { &[1, 1, 4] } else { &shape }),
                TensorMut::new(values, &shape).strides(&[if is("values") { 0 } else { 4 }, 4, 1]),
                if is("output") { input.columns(0..3) } else { input },
            );
            let operands = Operands::new(input, input, input, input);
            backward.run(
                if is("log_sums") {
                    operands
                } else {
                    operands.log_sums(Tensor::new(&[0.0; 2], &[2, 1]))
                },
                if is("sinks") { gradients.sinks(TensorMut::new(sinks, &[1])) } else { gradients },
            )
        });
    }
}
