//! Dense and ragged attention, forward and backward.

use candle_core::{DType, Device, IndexOp, Result, Tensor, Var};
use orihon_candle::{Options, attention, ragged_attention};

use super::{TYPES, assert_close, numbers, on, unfused};

type Change = fn(&Tensor) -> Result<Tensor>;

/// The output, and the gradient of each input.
fn results(
    place: (&Device, DType),
    inputs: &[Tensor],
    attend: impl Fn(&[Var]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let leaves = inputs
        .iter()
        .map(|own| Var::from_tensor(&on(place.0, place.1, own)))
        .collect::<Result<Vec<_>>>()?;
    let output = attend(&leaves)?;
    let gradients =
        (&output * on(place.0, place.1, &numbers(output.shape(), 9)))?.sum_all()?.backward()?;
    Ok([output]
        .into_iter()
        .chain(leaves.iter().map(|leaf| gradients.get(leaf).unwrap().clone()))
        .collect())
}

fn compare(
    (device, case): (&Device, &str),
    inputs: &[Tensor],
    plain: impl Fn(&[Var]) -> Result<Tensor>,
    fused: impl Fn(&[Var]) -> Result<Tensor>,
) -> Result<()> {
    let expected = results((&Device::Cpu, DType::F32), inputs, plain)?;
    for dtype in TYPES {
        for (index, result) in results((device, dtype), inputs, &fused)?.iter().enumerate() {
            assert_close(result, &expected[index], dtype, &format!("{case}, result {index}"));
        }
    }
    Ok(())
}

pub fn check(device: &Device) -> Result<()> {
    let causal = Options::new().causal();
    let layouts: [(&str, [usize; 4], Change); 5] = [
        ("plain", [2, 70, 2, 64], |x| Ok(x.clone())),
        ("heads before tokens", [2, 2, 70, 64], |x| x.transpose(1, 2)),
        ("columns before heads", [2, 70, 64, 2], |x| x.transpose(2, 3)),
        ("cut", [2, 71, 2, 67], |x| x.i((.., 1.., .., 3..))),
        ("broadcast", [1, 70, 2, 64], |x| x.broadcast_as((2, 70, 2, 64))),
    ];
    for (case, shape, change) in layouts {
        let plain = |x: &[Var]| {
            let one = |row| {
                unfused(
                    [&change(&x[0])?.i(row)?, &change(&x[1])?.i(row)?, &change(&x[2])?.i(row)?],
                    (0.125, None),
                    Ok,
                )
            };
            Tensor::stack(&[one(0)?, one(1)?], 0)
        };
        let fused =
            |x: &[Var]| attention(&change(&x[0])?, &change(&x[1])?, &change(&x[2])?, &causal);
        compare((device, case), &[0, 1, 2].map(|seed| numbers(&shape, seed)), plain, fused)?;
    }

    let lengths: [(usize, usize); 3] = [(140, 150), (1, 9), (30, 30)];
    let inputs = [
        numbers((171, 4, 40), 0),
        numbers((189, 2, 40), 1),
        numbers((189, 2, 24), 2),
        numbers(4, 3),
    ];
    let (slopes, shown) = ((numbers(4, 4).abs()? / 16.0)?, numbers((1, 1, 1, 150), 5).lt(1.0)?);
    let plain = |x: &[Var]| {
        let (mut parts, mut starts) = (Vec::new(), (0, 0));
        for (tokens, keys) in lengths {
            let distances =
                (0..tokens * keys).map(|at| (at / keys + keys - tokens).abs_diff(at % keys) as f32);
            let distances =
                Tensor::from_iter(distances, &Device::Cpu)?.reshape((1, tokens, keys))?;
            let hidden = ((shown.i((0, .., .., ..keys))?.to_dtype(DType::F32)? - 1.0)? * 1e9)?;
            let penalties = slopes.reshape((4, 1, 1))?.broadcast_mul(&distances)?;
            let bend = |scores: Tensor| {
                (((scores / 8.0)?.tanh()? * 8.0)? - &penalties)?.broadcast_add(&hidden)
            };
            let [k, v] = [&x[1], &x[2]].map(|own| own.narrow(0, starts.1, keys));
            parts.push(unfused(
                [&x[0].narrow(0, starts.0, tokens)?, &k?, &v?],
                (0.3, Some(&x[3])),
                bend,
            )?);
            starts = (starts.0 + tokens, starts.1 + keys);
        }
        Tensor::cat(&parts, 0)
    };
    let bent = causal
        .clone()
        .scale(0.3)
        .softcap(8.0)
        .alibi(&slopes.to_device(device)?)
        .mask(&shown.to_device(device)?);
    let fused =
        |x: &[Var]| ragged_attention(&x[0], &x[1], &x[2], &lengths, &bent.clone().sinks(&x[3]));
    compare((device, "ragged, with every option"), &inputs, plain, fused)?;

    let dropping = |x: &[Var]| {
        ragged_attention(&x[0], &x[1], &x[2], &lengths, &Options::new().dropout(0.3, 1))
    };
    compare((device, "dropout, as on the CPU"), &inputs[..3], dropping, dropping)
}

#[test]
fn a_sink_of_minus_infinity_that_is_trained_changes_nothing() -> Result<()> {
    let (cpu, sinks) =
        ((&Device::Cpu, DType::F32), Tensor::full(f32::NEG_INFINITY, 2, &Device::Cpu)?);
    let inputs = [numbers((1, 9, 2, 8), 0), sinks];
    let with =
        results(cpu, &inputs, |x| attention(&x[0], &x[0], &x[0], &Options::new().sinks(&x[1])))?;
    let without = results(cpu, &inputs[..1], |x| attention(&x[0], &x[0], &x[0], &Options::new()))?;
    with.iter().zip(&without).for_each(|(a, b)| assert_close(a, b, DType::F32, "no sink"));
    assert_eq!(with[2].to_vec1::<f32>()?, [0.0; 2]);
    Ok(())
}
