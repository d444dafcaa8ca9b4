//! The adapter against Burn's own unfused attention, which runs in f32 on the CPU.

use burn::module::Module;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, DType, Device, Distribution, Tensor, TensorData};
use orihon_burn::{AttentionConfig, Options, attention, is_fused};

type Change = fn(Tensor<4>) -> Tensor<4>;

/// Exact in every type.
fn numbers(shape: [usize; 4], seed: usize) -> TensorData {
    let number = |index: usize| ((index + 977 * seed).pow(2) % 251) as f32 / 64.0 - 2.0;
    TensorData::new(Vec::from_iter((0..shape.iter().product()).map(number)), shape)
}

fn floats(tensor: Tensor<4>) -> Vec<f32> {
    tensor.into_data().convert::<f32>().iter().collect()
}

/// The output, and the gradients of the three inputs. `change` makes each from a leaf.
fn results(
    (device, dtype): (&Device, DType),
    (shapes, change): ([[usize; 4]; 3], Change),
    attend: impl FnOnce([Tensor<4>; 3]) -> Tensor<4>,
) -> Vec<Vec<f32>> {
    let tensor = |shape, seed| Tensor::<4>::from_data(numbers(shape, seed), (device, dtype));
    let leaves = [0, 1, 2].map(|input| tensor(shapes[input], input).require_grad());
    let output = attend(leaves.clone().map(change));
    let gradients = (output.clone() * tensor(output.dims(), 3)).sum().backward();
    let gradients = leaves.iter().map(|leaf| leaf.grad(&gradients).unwrap());
    [output].into_iter().chain(gradients).map(floats).collect()
}

#[track_caller]
fn assert_close(results: &[Vec<f32>], expected: &[Vec<f32>], dtype: DType, case: &str) {
    // Four roundings of the type. In f32, of sums in another order.
    let limit = match dtype {
        DType::BF16 => 4.0 / 256.0,
        DType::F16 => 4.0 / 2048.0,
        _ => 1e-5,
    };
    for (index, (result, expected)) in results.iter().zip(expected).enumerate() {
        let squares = result.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        let error = (squares / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!(
            result.len() == expected.len() && error < limit,
            "{case}, {dtype:?}, result {index}: {error}"
        );
    }
}

fn agrees_with_burn(device: Device, dtypes: &[DType]) {
    let (device, cpu) = (device.autodiff(), Device::flex().autodiff());
    assert!(is_fused(&device));
    let same = [[2, 2, 70, 64]; 3];
    let cases: [(&str, [[usize; 4]; 3], Change); 8] = [
        ("plain", same, |x| x),
        ("causal", [[1, 2, 140, 64], [1, 2, 150, 64], [1, 2, 150, 64]], |x| x),
        ("causal, grouped and scaled", [[2, 4, 9, 20], [2, 2, 33, 20], [2, 2, 33, 7]], |x| x),
        ("mask and bias", same, |x| x),
        ("tokens before heads", [[2, 70, 2, 64]; 3], |x| x.swap_dims(1, 2)),
        ("columns before tokens", [[2, 2, 64, 70]; 3], |x| x.swap_dims(2, 3)),
        ("cut and flipped", [[2, 2, 71, 67]; 3], |x| x.narrow(2, 1, 70).narrow(3, 3, 64).flip([1])),
        ("cut and broadcast", [[1, 2, 70, 67]; 3], |x| x.narrow(3, 1, 64).expand([2, 2, 70, 64])),
    ];
    for (name, shapes, change) in cases {
        let (is_causal, scale) = (name.contains("causal"), name.contains("scaled").then_some(0.4));
        let masks = |device: &Device, dtype| {
            let mask = Tensor::<4>::from_data(numbers([2, 1, 1, 70], 4), device).greater_elem(1.0);
            name.contains("mask")
                .then(|| (mask, Tensor::from_data(numbers([1, 2, 70, 70], 5), (device, dtype))))
        };
        let expected = results((&cpu, DType::F32), (shapes, change), |[q, k, v]| {
            let [batch, heads, tokens, _] = q.dims();
            let [k, v] = [k, v].map(|x| {
                let [_, own, length, size] = x.dims();
                x.unsqueeze_dim::<5>(2)
                    .repeat_dim(2, heads / own)
                    .reshape([batch, heads, length, size])
            });
            let whole = [batch, heads, tokens, k.dims()[2]];
            let (mask, bias) =
                masks(&cpu, DType::F32).map(|(a, b)| (a.expand(whole), b.expand(whole))).unzip();
            let options = AttentionModuleOptions { is_causal, scale, ..Default::default() };
            burn::tensor::module::attention(q, k, v, mask, bias, options)
        });
        for &dtype in dtypes {
            let mut options = scale.into_iter().fold(Options::new(), Options::scale);
            options =
                masks(&device, dtype).into_iter().fold(options, |all, (a, b)| all.mask(a).bias(b));
            options = if is_causal { options.causal() } else { options };
            let fused = |[q, k, v]: [_; 3]| attention(q, k, v, options).unwrap();
            assert_close(
                &results((&device, dtype), (shapes, change), fused),
                &expected,
                dtype,
                name,
            );
        }
    }
    let dropping =
        |[q, k, v]: [_; 3]| attention(q, k, v, Options::new().dropout(0.3).seed(1)).unwrap();
    let expected = results((&cpu, DType::F32), (same, |x| x), dropping);
    for &dtype in dtypes {
        let own =
            results((&device.clone().gradient_checkpointing(), dtype), (same, |x| x), dropping);
        assert_close(&own, &expected, dtype, "dropout, with checkpointing");
    }
}

#[test]
fn the_cpu_agrees_with_burn() {
    agrees_with_burn(Device::flex(), &[DType::F32, DType::F16, DType::BF16]);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_agrees_with_burn() {
    agrees_with_burn(Device::cuda(0), &[DType::F32, DType::F16, DType::BF16]);
    let on = |device: Device| Tensor::<4>::zeros([1, 1, 2, 8], &device);
    let mixed =
        attention(on(Device::cuda(0)), on(Device::flex()), on(Device::cuda(0)), Options::new());
    assert!(mixed.unwrap_err().to_string().starts_with("keys: expected the queries' device"));
}

/// Burn's kernels before and after each call take long, so a call out of order reads or loses numbers.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_keeps_the_order_of_burns_stream() {
    let device = Device::cuda(0);
    let mut x = Tensor::<4>::zeros([4, 16, 4096, 64], &device);
    for _ in 0..20 {
        // With equal scores, attention gives the mean of the values.
        let values = x.clone() + 1.0;
        x = attention(x.zeros_like(), x.zeros_like(), values, Options::new().causal()).unwrap();
    }
    assert!((x - 20.0).abs().max().into_scalar::<f32>() < 1e-2);
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_agrees_with_burn() {
    let started = Device::wgpu_options().init_with_setup().unwrap();
    assert!(!is_fused(&started.0));
    agrees_with_burn(orihon_burn::wgpu_device(started).unwrap(), &[DType::F32]);
}

#[test]
fn dropout_is_off_outside_training() {
    let module = AttentionConfig::new().with_dropout(0.5).init().unwrap();
    let run = |module: &orihon_burn::Attention, device: &Device| {
        let x = Tensor::<4>::from_data(numbers([1, 1, 30, 8], 0), device);
        floats(module.forward(x.clone(), x.clone(), x, None).unwrap())
    };
    let (plain, training) = (Device::flex(), Device::flex().autodiff());
    let whole = run(&AttentionConfig::new().init().unwrap(), &training);
    assert_eq!(run(&module, &plain), whole);
    assert_eq!(run(&module.valid(), &training), whole);
    let [first, second, again] = [true, false, true].map(|restarts| {
        if restarts {
            orihon_burn::seed(9);
        }
        run(&module, &training)
    });
    assert!(first != whole && first != second && first == again);
}

#[test]
fn only_some_inputs_may_want_gradients() {
    let (plain, training) = (Device::flex(), Device::flex().autodiff());
    let [q, v] = [0, 1].map(|seed| Tensor::<4>::from_data(numbers([1, 1, 5, 8], seed), &plain));
    let k = Tensor::<4>::from_data(numbers([1, 1, 5, 8], 2), &training).require_grad();
    let gradients = attention(q, k.clone(), v, Options::new()).unwrap().sum().backward();
    assert!(floats(k.grad(&gradients).unwrap()).iter().any(|number| *number != 0.0));
}

#[test]
fn a_query_without_keys_gives_zeros_under_a_mask_too() {
    let device = Device::flex();
    let [q, none] = [3, 0].map(|length| Tensor::<4>::ones([1, 1, length, 8], &device));
    let options = Options::new().mask(Tensor::<4, Bool>::empty([1, 1, 3, 0], &device));
    assert_eq!(floats(attention(q, none.clone(), none, options).unwrap()), [0.0; 24]);
}

#[test]
fn an_argument_that_does_not_fit_is_named() {
    let device = Device::flex().autodiff();
    let of = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
    let (x, plain) = (|| of([2, 4, 3, 8]), Options::new);
    let mask = Tensor::<4, Bool>::empty([2, 1, 3, 4], &device);
    let wide = || of([1, 1, 2, 264]).require_grad();
    for ([q, k, v], options, cause) in [
        ([x().cast(DType::F64), x(), x()], plain(), "queries: expected f32, f16 or bf16, not f64"),
        (
            [x(), x().cast(DType::F16), x()],
            plain(),
            "keys: expected the queries' type f32, not f16",
        ),
        ([x(), of([2, 4, 3, 7]), x()], plain(), "keys: expected the shape [2, 4, 3, 8]"),
        ([x(), x(), of([2, 4, 5, 8])], plain(), "values: expected the shape [2, 4, 3, 8]"),
        ([x(), of([2, 3, 3, 8]), of([2, 3, 3, 8])], plain(), "keys: 4 query heads cannot share 3"),
        ([x(), x(), x()], plain().dropout(1.0), "dropout: it must be"),
        ([x(), x(), x()], plain().dropout(-0.1), "dropout: it must be"),
        ([x(), x(), x()], plain().scale(f64::NAN), "scale: it must be"),
        ([x(), x(), x()], plain().mask(mask), "mask: the shape [2, 1, 3, 4] does not broadcast"),
        (
            [x(), x(), x()],
            plain().bias(of([1, 1, 3, 3]).require_grad() * 2.0),
            "bias: it wants a gradient",
        ),
        ([wide(), wide(), wide()], plain(), "a backward pass takes heads of up to 256"),
    ] {
        let error = attention(q, k, v, options).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error:?} does not say {cause:?}");
    }
    assert!(AttentionConfig::new().with_dropout(f64::NAN).init().is_err());
}
