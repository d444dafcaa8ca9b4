//! `ORIHON_TRIALS` narrows these to the trials whose names contain it, as in `seed 07`.

use super::*;
use crate::attention::DataType::{Bf16, Bool, F16, F32, Fp8};
use crate::trials::{Arrangement, Form};

fn passes(rig: &Rig) {
    passes_some(rig, |_| true);
}

/// For emulators, which take seconds for each: a twentieth of the random cases, and the others less
/// some further shapes of the same features.
#[cfg(any(feature = "wgpu", target_arch = "aarch64"))]
fn is_sampled(name: &str) -> bool {
    let further = [
        "latent, ",
        "128 heads",
        "heads of 512",
        "128 columns",
        "with latents",
        "scale of its own",
    ];
    match name.split_once("seed ") {
        Some((_, seed)) => seed.parse::<u64>().unwrap() % 20 == 0,
        None => !further.iter().any(|part| name.contains(part)),
    }
}

fn passes_some(rig: &Rig, by_default: impl Fn(&str) -> bool + Sync) {
    let filter = std::env::var("ORIHON_TRIALS").ok();
    let wanted = |name: &str| filter.as_ref().map_or(by_default(name), |own| name.contains(own));
    let (mut count, mut failed) = (0, Vec::new());
    check_attention(rig, &wanted, &mut |name, verdict| {
        count += 1;
        println!("{name}: {verdict:?}");
        failed.extend(verdict.is_err().then_some(name));
    });
    assert!(count > 0 && failed.is_empty(), "of {count} on {}: {failed:#?}", rig.context);
}

#[test]
fn every_instruction_set_of_this_processor_passes_the_trials() {
    Rig::cpus(3).iter().for_each(passes);
}

/// For an emulator. A real processor gets all cases, above.
#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs NEON with dot products"]
fn neon_passes_the_trials() {
    let rig = Rig::cpus(2).remove(0);
    assert!(rig.context.to_string().contains("NEON"));
    passes_some(&rig, is_sampled);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_passes_the_trials_on_its_best_kernels() {
    passes(&Rig::cuda(0, true).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_passes_the_trials_without_hoppers_kernels() {
    passes(&Rig::cuda(0, false).unwrap());
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_passes_the_trials() {
    let is_real = !crate::device::wgpu::Adapter::numbered(0).unwrap().is_software();
    let wanted = |name: &str| is_real || is_sampled(name);
    passes_some(&Rig::open(crate::Device::Wgpu(0), None, true).unwrap(), wanted);
}

#[test]
fn the_tolerances_notice_small_mistakes() {
    let rig = Rig::cpus(2).remove(0);
    let right = |data_type| Case {
        window: Some((150, 0)),
        softcap: Some(30.0),
        sharpness: 2.0,
        log_sums: false,
        ..Case::new(data_type, [4, 2], 64, &[(40, 300)])
    };
    for (data_type, drift) in [(Bf16, 1e-2), (F16, 1e-3), (F32, 1e-4)] {
        let case = right(data_type);
        let mistakes = [
            Case { window: Some((149, 0)), ..case.clone() },
            Case { window: Some((150, 1)), ..case.clone() },
            Case { top_left: true, ..case.clone() },
            Case { softcap: None, ..case.clone() },
            Case { scale: Some(0.125 * (1.0 + drift)), ..case.clone() },
        ];
        case.check(&rig).unwrap();
        for mistaken in mistakes {
            let outcome = case.run(&rig, &mut mistaken.plan(&rig).unwrap()).unwrap();
            assert!(case.judge(&outcome, "").is_err(), "{mistaken:?}");
        }
    }
}

#[test]
fn the_gradients_tolerances_notice_small_mistakes() {
    let rig = Rig::cpus(2).remove(0);
    for (data_type, drift) in [(Bf16, 3e-2), (F16, 4e-3), (F32, 2e-4)] {
        let plain = Case::new(data_type, [4, 2], 64, &[(40, 100)]);
        let case = Case {
            window: Some((50, 0)),
            softcap: Some(30.0),
            sharpness: 2.0,
            dropout: 0.1,
            ..plain
        };
        case.check_gradients(&rig).unwrap();
        for mistaken in [
            Case { window: Some((49, 0)), ..case.clone() },
            Case { softcap: None, ..case.clone() },
            Case { dropout: 0.102, ..case.clone() },
            Case { scale: Some(0.125 * (1.0 + drift)), ..case.clone() },
        ] {
            let outcome = case.differentiate(&rig, &mut mistaken.backward(&rig).unwrap()).unwrap();
            assert!(case.judge_gradients(&outcome, "").is_err(), "{mistaken:?}");
        }
    }
}

#[test]
fn gradients_on_the_cpu_are_the_same_bits_with_any_number_of_threads() {
    let case = Case { dropout: 0.1, ..training::causal(40, &[(330, 400)]) };
    let [whole, split] = [1, 3].map(|threads| {
        let rig = Rig::cpus(threads).remove(0);
        let mut backward = case.backward(&rig).unwrap();
        assert_eq!(backward.kernels().contains("two passes"), threads > 1);
        case.differentiate(&rig, &mut backward).unwrap()
    });
    assert!(whole == split);
}

#[test]
fn the_random_cases_have_every_variant_in_prefill_and_in_decode() {
    use Arrangement::{Broadcast, HeadsFirst, Packed, Padded};
    let traits = |case: &Case| {
        let mut traits = Vec::from([
            case.form == Form::Dense,
            case.form == Form::Ragged,
            case.latent,
            case.key_size % 2 == 1,
            case.key_size != case.value_size && !case.latent,
            case.query_heads == 3 * case.kv_heads || case.query_heads == 7 * case.kv_heads,
            case.cache_type == Fp8,
            case.cache_type != Fp8 && case.cache_type != case.query_type,
            case.window == Case::CAUSAL && case.top_left,
            case.window.is_some() && case.window != Case::CAUSAL,
            case.softcap.is_some(),
            case.alibi,
            case.sinks,
            case.invariant,
            case.lengths.iter().any(|&(queries, keys)| queries == 0 || keys == 0),
        ]);
        traits.extend([8, 16, 32, 64].map(|size| case.form == Form::Paged(size)));
        traits.extend([HeadsFirst, Padded, Packed, Broadcast].map(|own| case.arrangement == own));
        traits.extend([32, 64, 80, 96, 112, 128, 192, 256, 512].map(|own| case.key_size == own));
        traits.extend([F32, F16, Bf16].map(|own| case.query_type == own));
        traits.extend([Bool, F32, F16, Bf16].map(|t| case.mask.is_some_and(|m| m.data_type == t)));
        traits
    };
    for queries in [1..2, 17..usize::MAX] {
        let fits =
            |case: &Case| case.lengths.iter().any(|own| queries.contains(&own.0) && own.1 > 0);
        let all =
            Vec::from_iter((0..RANDOM_CASES).map(Case::random).filter(fits).map(|c| traits(&c)));
        let missing = (0..all[0].len()).filter(|&index| all.iter().all(|own| !own[index]));
        assert_eq!(Vec::from_iter(missing), [0; 0], "with {queries:?} queries");
    }
}

/// A run allocates nothing, or no graph could capture it. The limit is half a bit for each pair.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_plans_take_no_memory_for_each_pair_of_query_and_key() {
    let lengths = [(1 << 17, 1 << 17), (1, 1 << 17)];
    let plain = Case { query_heads: 2, ..faults::paged(&lengths) };
    let in_fp8 = Case { allow_fp8: true, ..plain.clone() };
    for hoppers_kernels in [true, false] {
        let rig = Rig::cuda(0, hoppers_kernels).unwrap();
        let free = || rig.card.as_ref().unwrap().gpu.free_bytes().unwrap();
        for case in [&plain, &in_fp8, &Case::latent(Bf16, 16, &lengths)] {
            let (before, _plan) = (free(), case.plan(&rig).unwrap());
            assert!(before.saturating_sub(free()) < 1 << 30, "{case:?}");
        }
    }
}

/// The card's free memory counts the kernels and the driver's rounding too.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_plans_for_training_take_less_than_their_tensors() {
    let case = Case { window: Case::CAUSAL, ..Case::new(Bf16, [16, 16], 128, &[(16384, 16384)]) };
    let tensor_bytes = 8 * case.placement().end(0);
    for hoppers_kernels in [true, false] {
        let rig = Rig::cuda(0, hoppers_kernels).unwrap();
        let free = || rig.card.as_ref().unwrap().gpu.free_bytes().unwrap();
        let (before, _plans) = (free(), (case.plan(&rig).unwrap(), case.backward(&rig).unwrap()));
        let bytes = before.saturating_sub(free());
        println!("{bytes} bytes of plans beside {tensor_bytes} of tensors");
        assert!(bytes < tensor_bytes);
    }
}
