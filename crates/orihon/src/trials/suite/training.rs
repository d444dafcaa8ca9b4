//! Dropout, and the backward pass.

use super::{Trials, faults};
use crate::attention::DataType::{Bf16, Bool, F16, F32, Fp8};
use crate::trials::{Arrangement, Case, Form, Hazard, Mask, Rig, ensure};
use crate::{Error, Result};

pub const RANDOM_CASES: u64 = 32;

pub fn causal(size: usize, lengths: &[(usize, usize)]) -> Case {
    Case { window: Case::CAUSAL, ..Case::new(Bf16, [2, 1], size, lengths) }
}

pub fn add(trials: &mut Trials) {
    let mixed = [(150, 170), (1, 300), (3, 0)];
    for (name, case) in [
        ("a paged cache", faults::paged(&mixed)),
        ("an FP8 cache", Case { cache_type: Fp8, ..faults::paged(&[(1, 90), (1, 40)]) }),
        ("latents", Case::latent(F16, 16, &[(9, 90), (1, 150)])),
        ("`allow_fp8`", Case { allow_fp8: true, ..faults::paged(&mixed) }),
    ] {
        trials.case(&format!("dropout with {name}"), Case { dropout: 0.3, ..case });
    }

    let mask = Mask { data_type: Bool, broadcasts: [false, true, false, false], transposed: false };
    let bent = |case| Case {
        softcap: Some(5.0),
        alibi: true,
        sinks: true,
        mask: Some(mask),
        dropout: 0.2,
        ..case
    };
    let dense = |case| Case { form: Form::Dense, ..case };
    let edges = [(300, 20), (0, 140), (1, 0), (0, 0), (129, 129), (1, 257)];
    let cases = [
        ("many tiles of 64 columns", causal(64, &[(530, 530)])),
        (
            "many tiles of 128 columns",
            Case { window: None, ..dense(causal(128, &[(200, 260); 2])) },
        ),
        ("every option at 64 columns", bent(causal(64, &[(140, 270), (70, 9)]))),
        ("every option at 128 columns", bent(causal(128, &[(140, 140)]))),
        ("every option in f32", bent(Case::new(F32, [2, 2], 256, &[(70, 50)]))),
        (
            "small weights in f16",
            Case { sharpness: 4.0, ..Case::new(F16, [1, 1], 64, &[(200, 200), (1, 2000)]) },
        ),
        ("empty sides", causal(64, &edges)),
        (
            "keys behind the window",
            Case { window: Some((40, 3)), ..causal(128, &[(150, 700), (9, 200)]) },
        ),
        (
            "keys beyond the last query",
            Case { top_left: true, ..causal(128, &[(70, 400), (200, 30)]) },
        ),
        ("no key", Case { sinks: true, ..dense(causal(64, &[(5, 0)])) }),
        ("no query", dense(causal(64, &[(0, 5)]))),
        ("no sequence", causal(64, &[])),
        ("many short sequences", causal(64, &[(3, 3); 70])),
        (
            "tensors beyond 2^32",
            Case { arrangement: Arrangement::Far, ..dense(causal(128, &[(70, 70); 2])) },
        ),
    ];
    let random =
        (0..RANDOM_CASES).map(|seed| (format!("seed {seed:02}"), Case::random_training(seed)));
    for (name, case) in cases.map(|(name, case)| (name.into(), case)).into_iter().chain(random) {
        let describe = |case: &Case, error| Error::device(format!("{error}, in {case:?}"));
        trials.add(&format!("gradients, {name}"), move |rig| {
            case.check_gradients(rig).map_err(|error| describe(&case, error))
        });
    }
    trials.add("gradients, the same bits in any batch", the_same_bits);
    trials.add("gradients, beside a sequence that overflowed", beside_an_overflow);
}

fn beside_an_overflow(rig: &Rig) -> Result<String> {
    let alone = causal(64, &[(70, 70)]);
    let both = Case { hazard: Some(Hazard::Overflow), ..causal(64, &[(70, 70), (90, 90)]) };
    let mut backward = both.backward(rig)?;
    let mut outcome = both.differentiate(rig, &mut backward)?;
    ensure!(outcome[1][70][0].is_nan(), "the second sequence's NaN was lost");
    outcome.iter_mut().zip([2 * 70, 70, 70, 0]).for_each(|(rows, first)| rows.truncate(first));
    alone.judge_gradients(&outcome, &backward.kernels())
}

/// One plan takes each batch in turn.
fn the_same_bits(rig: &Rig) -> Result<String> {
    let batch = |lengths: &[_]| Case { invariant: true, dropout: 0.1, ..causal(64, lengths) };
    let (alone, crowd) = (batch(&[(300, 420)]), batch(&[(300, 420), (400, 400), (1, 9)]));
    let mut backward = alone.backward(rig)?;
    let first = alone.differentiate(rig, &mut backward)?;
    for case in [&crowd, &alone] {
        backward.update(&case.batch())?;
        let again = case.differentiate(rig, &mut backward)?;
        ensure!(
            first.iter().zip(again).all(|(first, again)| again.starts_with(first)),
            "they differ"
        );
    }
    alone.judge_gradients(&first, &backward.kernels())
}
