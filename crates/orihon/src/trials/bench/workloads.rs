//! The rows of `orihon bench attention`. `benches/attention` times other libraries on the same.

use super::{Call, Workload};
use crate::attention::DataType::{self, Bf16, Bool, F16, F32, Fp8};
use crate::trials::{Arrangement, Case, Form, Mask, Rig};

/// Of a batch in prefill, as in the FlashAttention papers.
const TOKENS: usize = 16384;
const HIDDEN_SIZE: usize = 2048;
const LENGTHS: [usize; 3] = [1024, 4096, 16384];

impl Workload {
    /// Sequences that only decode are replayed as a graph, as an engine would.
    pub fn new(name: impl Into<String>, case: Case) -> Self {
        let call = if case.longest().0 == 1 { Call::Replay } else { Call::Run };
        Self { name: name.into(), case: Case { log_sums: false, ..case }, call }
    }

    fn backward(name: &str, case: Case) -> Self {
        Self { name: format!("backward {name}"), case, call: Call::Backward }
    }
}

/// Those that suit the rig's device.
pub fn attention_workloads(rig: &Rig) -> Vec<Workload> {
    if rig.is_cuda() { [compared(), others(), training()].concat() } else { on_cpu() }
}

fn compared() -> Vec<Workload> {
    let mut rows = Vec::new();
    let mut add = |name: String, case| rows.push(Workload::new(name, case));
    for size in [64, 128] {
        for (name, window) in [("dense", None), ("dense causal", Case::CAUSAL)] {
            for n in LENGTHS {
                add(format!("{name} n={n} d={size}"), Case { window, ..dense(Bf16, n, size) });
            }
        }
    }
    for n in LENGTHS {
        add(
            format!("paged causal n={n}"),
            Case { window: Case::CAUSAL, ..paged(TOKENS / n, n, n) },
        );
    }
    for (batch, n) in [(1, 4096), (1, 32768), (16, 1024), (64, 4096), (256, 1024)] {
        add(format!("decode {batch}x{n}"), paged(batch, 1, n));
    }
    add("decode 64x4096 fp8 cache".into(), Case { cache_type: Fp8, ..paged(64, 1, 4096) });
    for heads in [16, 128] {
        add(format!("latent 64x4096 heads={heads}"), Case::latent(Bf16, heads, &[(1, 4096); 64]));
    }
    let in_fp8 = Case { allow_fp8: true, ..dense(Bf16, TOKENS, 128) };
    add("fp8 n=16384 d=128 with quantising".into(), in_fp8.clone());
    rows.push(Workload { call: Call::RunAgain, ..Workload::new("fp8 n=16384 d=128", in_fp8) });
    rows
}

fn others() -> Vec<Workload> {
    let sized = |size| Workload::new(format!("dense n=4096 d={size}"), dense(Bf16, 4096, size));
    let mask = Mask { data_type: Bool, broadcasts: [true, true, false, false], transposed: false };
    let options = [
        ("f16 n=4096 d=128", dense(F16, 4096, 128)),
        ("f32 n=1024 d=128", dense(F32, 1024, 128)),
        ("softcap n=4096 d=128", Case { softcap: Some(50.0), ..dense(Bf16, 4096, 128) }),
        ("mask n=1024 d=128", Case { mask: Some(mask), ..dense(Bf16, 1024, 128) }),
    ];
    let sizes = [32, 80, 96, 112, 192, 256, 512].map(sized);
    sizes.into_iter().chain(options.map(|(name, case)| Workload::new(name, case))).collect()
}

fn training() -> Vec<Workload> {
    let mut rows = Vec::new();
    for size in [64, 128] {
        for (name, window) in [("full", None), ("causal", Case::CAUSAL)] {
            for n in [4096, 16384] {
                let case = Case { window, ..dense(Bf16, n, size) };
                rows.push(Workload::backward(&format!("{name} n={n} d={size}"), case));
            }
        }
    }
    let dropping = Case { dropout: 0.1, ..dense(Bf16, 4096, 128) };
    rows.push(Workload::new("dropout n=4096 d=128", dropping.clone()));
    let options = [
        ("with dropout", dropping),
        ("invariant", Case { invariant: true, ..dense(Bf16, 4096, 128) }),
        ("at d=256", dense(Bf16, 4096, 256)),
        ("in f32", dense(F32, 1024, 64)),
    ];
    rows.extend(options.map(|(name, case)| Workload::backward(name, case)));
    rows
}

fn on_cpu() -> Vec<Workload> {
    let prefill = Case {
        form: Form::Dense,
        arrangement: Arrangement::HeadsFirst,
        window: Case::CAUSAL,
        ..Case::new(F32, [8, 8], 128, &[(4096, 4096)])
    };
    let decode = |(batch, n)| Workload::new(format!("decode {batch}x{n}"), paged(batch, 1, n));
    let decodes = [(1, 4096), (1, 32768), (16, 1024)].map(decode);
    let backward = Workload::backward("causal n=4096 d=128", prefill.clone());
    [Workload::new("f32 causal n=4096 d=128", prefill), backward]
        .into_iter()
        .chain(decodes)
        .collect()
}

fn dense(data_type: DataType, n: usize, size: usize) -> Case {
    let (heads, lengths) = (HIDDEN_SIZE / size, vec![(n, n); TOKENS / n]);
    Case { form: Form::Dense, ..Case::new(data_type, [heads; 2], size, &lengths) }
}

/// Llama 3 8B's heads. A block of keys is followed by its values.
fn paged(batch: usize, queries: usize, keys: usize) -> Case {
    let case = Case::new(Bf16, [32, 8], 128, &vec![(queries, keys); batch]);
    Case { form: Form::Paged(16), arrangement: Arrangement::Packed, ..case }
}
