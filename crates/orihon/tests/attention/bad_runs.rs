//! Tensors that do not fit their buffer or their plan.

use orihon::attention::DataType::{Bf16, Bool, F32, Fp8};
use orihon::attention::{Attention, Batch, Operands, Plan, Tensor, TensorMut};

use crate::{context, refused_untouched};

static ONES: [f32; 1024] = [1.0; 1024];
const QUERIES: [usize; 3] = [3, 4, 8];
const CACHE: [usize; 4] = [3, 8, 2, 8];

fn ones(shape: &[usize]) -> Tensor<'static> {
    Tensor::new(&ONES, shape)
}

fn bytes() -> &'static [u8] {
    bytemuck::cast_slice(&ONES)
}

fn plain() -> Attention {
    Attention::new(F32, 4, 2, 8)
}

fn plan(attention: &Attention) -> Plan {
    let batch = Batch::paged(8, [(2, 9, vec![2, 0]), (1, 4, vec![1])]);
    Plan::new(&context(), attention, &batch).unwrap()
}

fn fitting(output: TensorMut) -> Operands {
    Operands::new(ones(&QUERIES), ones(&CACHE), ones(&CACHE), output)
}

#[test]
fn the_tensors_that_these_tests_spoil_do_fit() {
    let mut output = [0.0; 96];
    plan(&plain()).run(fitting(TensorMut::new(&mut output, &QUERIES))).unwrap();
    assert!(output.iter().all(|number| (number - 1.0).abs() < 1e-6), "{output:?}");
}

#[test]
fn bad_queries_are_refused() {
    // SAFETY: a context on the CPU reads no GPU memory.
    let on_a_gpu = unsafe { Tensor::on_cuda(F32, 0, 384, &QUERIES) };
    for (queries, cause) in [
        (ones(&[2, 4, 8]), "expected the shape [1, 3, 4, 8], not [1, 2, 4, 8]"),
        (ones(&[1, 1, 3, 4, 8]), "a shape has at most four axes"),
        (ones(&[usize::MAX, 4, 8]), "an axis is over"),
        (
            Tensor::new(&ONES[..95], &QUERIES),
            "the shape [3, 4, 8] of f32 with strides [32, 8, 1] spans 384 bytes",
        ),
        (ones(&QUERIES).strides(&[usize::MAX, 8, 1]), "the shape [3, 4, 8] of f32 with strides"),
        (ones(&QUERIES).strides(&[8, 1]), "there must be one stride for each axis"),
        (ones(&QUERIES).strides(&[64, 16, 2]), "the last axis must have a stride of 1"),
        (ones(&QUERIES).columns(4..12), "the chosen columns are not within"),
        (ones(&QUERIES).scale(2.0), "only fp8 has a scale"),
        (Tensor::from_bytes(Bf16, bytes(), &QUERIES), "expected f32, not bf16"),
        (Tensor::from_bytes(Bool, bytes(), &QUERIES), "only a mask can be bool"),
        (Tensor::from_bytes(F32, &bytes()[1..], &QUERIES), "f32 must start at a multiple of 4"),
        (on_a_gpu, "the tensor is on a GPU through CUDA, and the context on the host"),
    ] {
        refused_untouched(&format!("queries: {cause}"), |output| {
            let output = TensorMut::new(output, &QUERIES);
            plan(&plain()).run(Operands::new(queries, ones(&CACHE), ones(&CACHE), output))
        });
    }
}

#[test]
fn bad_keys_and_values_are_refused() {
    let fp8 = |shape: &[usize]| Tensor::from_bytes(Fp8, bytes(), shape).scale(1.0);
    for (bad, cause) in [
        (fp8(&[2, 8, 2, 8]), "a table names block 2 of 2"),
        (fp8(&[3, 16, 2, 8]), "expected the shape [3, 8, 2, 8]"),
        (fp8(&[3, 8, 4, 8]), "expected the shape [3, 8, 2, 8]"),
        (fp8(&[3, 8, 2, 4]), "expected the shape [3, 8, 2, 8]"),
        (Tensor::from_bytes(Fp8, bytes(), &CACHE), "an fp8 tensor needs its `scale`"),
        (fp8(&CACHE).scale(0.0), "0 is not a positive scale"),
        (fp8(&CACHE).scale(f32::NAN), "NaN is not a positive scale"),
        (ones(&CACHE), "expected fp8, not f32"),
    ] {
        for (name, keys, values) in [("keys", bad, fp8(&CACHE)), ("values", fp8(&CACHE), bad)] {
            refused_untouched(&format!("{name}: {cause}"), |output| {
                let output = TensorMut::new(output, &QUERIES);
                let operands = Operands::new(ones(&QUERIES), keys, values, output);
                plan(&plain().kv_type(Fp8)).run(operands)
            });
        }
    }
}

#[test]
fn keys_without_pages_have_the_length_of_their_batch() {
    for batch in [Batch::dense(1, 3, 6), Batch::ragged([(2, 2), (1, 4)])] {
        refused_untouched("keys: expected the shape [1, 6, 2, 8]", |output| {
            let (keys, output) = (ones(&[5, 2, 8]), TensorMut::new(output, &QUERIES));
            let operands = Operands::new(ones(&QUERIES), keys, keys, output);
            Plan::new(&context(), &plain(), &batch)?.run(operands)
        });
    }
}

#[test]
fn bad_outputs_are_refused() {
    for (shape, strides, cause) in [
        ([3, 4, 4], [32, 8, 1], "output: expected the shape"),
        (QUERIES, [0, 8, 1], "output: the strides make its numbers overlap"),
        (QUERIES, [32, 7, 1], "output: the strides make its numbers overlap"),
        (QUERIES, [512, 8, 1], "and the buffer has 4096"),
    ] {
        refused_untouched(cause, |output| {
            plan(&plain()).run(fitting(TensorMut::new(output, &shape).strides(&strides)))
        });
    }
    for (shape, strides, cause) in [
        ([4, 3], [3, 1], "log_sums: expected the shape"),
        ([3, 4], [1, 1], "log_sums: the strides make its numbers overlap"),
    ] {
        refused_untouched(cause, |both| {
            let (output, log_sums) = both.split_at_mut(512);
            let log_sums = TensorMut::new(log_sums, &shape).strides(&strides);
            plan(&plain()).run(fitting(TensorMut::new(output, &QUERIES)).log_sums(log_sums))
        });
    }
}

#[test]
fn masks_slopes_and_sinks_have_to_match_the_plan() {
    type Give = for<'a> fn(Operands<'a>, Tensor<'a>) -> Operands<'a>;
    let options: [(_, _, Give, &[usize], &[usize]); 3] = [
        ("mask", plain().mask(F32), |all, own| all.mask(own), &[2, 4, 2, 9], &[2, 4, 2, 8]),
        ("slopes", plain().alibi(), |all, own| all.slopes(own), &[2, 4], &[3, 4]),
        ("sinks", plain().sinks(), |all, own| all.sinks(own), &[4], &[2]),
    ];
    for (name, attention, give, right, wrong) in options {
        for (attention, tensor, cause) in [
            (&attention, None, "in the plan's `Attention`, but not given"),
            (&plain(), Some(ones(right)), "given, but not in the plan's `Attention`"),
            (&attention, Some(ones(wrong)), "expected the shape"),
            (&attention, Some(Tensor::from_bytes(Bf16, bytes(), right)), "expected f32, not bf16"),
        ] {
            refused_untouched(&format!("{name}: {cause}"), |output| {
                let operands = fitting(TensorMut::new(output, &QUERIES));
                plan(attention).run(tensor.into_iter().fold(operands, give))
            });
        }
    }
}
