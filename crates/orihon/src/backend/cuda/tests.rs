//! Compiles the kernels for cards that need not be present.

use super::Target;
use super::attention::Route;
use super::attention::backward::Method;
use super::compile::Nvrtc;
use super::kernel::Spec;
use crate::ops::attention::DataType::{Bf16, Bool, F16, F32, Fp8};
use crate::ops::attention::Variant;

/// With the most shared memory of one block, from the CUDA programming guide.
const TARGETS: [Target; 3] = [
    Target { capability: 80, shared_bytes: 163 << 10, on_hopper: false, ..Target::H100 },
    Target::H100,
    Target { capability: 120, shared_bytes: 99 << 10, on_hopper: false, ..Target::H100 },
];

/// The number before `unit` in the assembler's report on one kernel.
fn reported(log: &str, entry: &str, unit: &str) -> usize {
    let own =
        log.split("Compiling entry function").find(|part| part.starts_with(&format!(" '{entry}'")));
    let before = own.expect("the assembler reports each kernel").split_once(unit);
    before.map_or(0, |(before, _)| before.split_whitespace().last().unwrap().parse().unwrap())
}

/// Prints what the kernel uses, and says what is wrong with it.
fn fault(nvrtc: &Nvrtc, spec: &Spec, target: Target) -> Option<String> {
    let architecture = target.architecture();
    let log = match nvrtc.compile(spec, &architecture) {
        Ok(compiled) => compiled.log,
        Err(error) => return Some(error.to_string()),
    };
    let fixed = reported(&log, spec.entry, "bytes smem");
    println!(
        "{architecture} {}: {} registers, {} spilled, {fixed} + {} shared",
        spec.entry,
        reported(&log, spec.entry, "registers"),
        reported(&log, spec.entry, "bytes spill stores"),
        spec.shared_bytes
    );
    assert!(spec.entry != "sample" || fixed > 0, "the report was misread: {log}");
    if fixed + spec.shared_bytes > target.shared_bytes {
        return Some(format!("{} has too much shared memory for {architecture}", spec.entry));
    }
    // The assembler only informs of a wgmma that it had to serialise. docs/install.md tells of the
    // one kernel in which old ones do.
    let is_known = spec.entry == "attend_to_latents" && nvrtc.version < (12, 4);
    (log.contains("warning") || (log.contains("Performance Loss") && !is_known)).then_some(log)
}

pub fn compile_for_each_target(specs: impl Fn(Target) -> Vec<Spec> + Sync) {
    let nvrtc = Nvrtc::find(|_| true).expect("NVRTC is installed");
    let faults_of = |target: Target| {
        // An NVRTC that is older than sm_120 gets sm_89, which has as little shared memory.
        let is_known = nvrtc.capabilities.contains(&target.capability);
        let target = if is_known { target } else { Target { capability: 89, ..target } };
        Vec::from_iter(specs(target).iter().filter_map(|spec| fault(&nvrtc, spec, target)))
    };
    let faults = std::thread::scope(|scope| {
        let compilers = TARGETS.map(|target| scope.spawn(move || faults_of(target)));
        compilers.map(|compiler| compiler.join().unwrap()).concat()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs NVRTC, but no GPU"]
fn nvrtc_compiles_each_variant_of_attention() {
    let heads = |data_type, size| Variant::new(data_type, 8, 2, size);
    let latent = |data_type| Variant {
        latent: true,
        value_size: 512,
        ..Variant::new(data_type, 16, 1, 576)
    };
    let bent = Variant { softcap: Some(50.0), alibi: true, sinks: true, ..heads(Bf16, 128) };
    let variants = [
        Variant { page_keys: 16, ..heads(Bf16, 128) },
        heads(F16, 64),
        Variant { page_keys: 8, mask: Some(Bool), ..heads(F16, 256) },
        Variant { page_keys: 32, value_size: 128, ..heads(Bf16, 192) },
        Variant { value_size: 192, ..heads(Bf16, 80) },
        Variant { mask: Some(Bf16), ..bent },
        Variant { page_keys: 16, cache_type: Fp8, ..heads(Bf16, 128) },
        Variant { allow_fp8: true, ..heads(Bf16, 128) },
        Variant { allow_fp8: true, page_keys: 16, ..heads(F16, 64) },
        Variant { allow_fp8: true, mask: Some(Bool), ..bent },
        Variant { page_keys: 64, ..heads(Bf16, 512) },
        Variant { cache_type: F16, mask: Some(F32), ..heads(F32, 33) },
        Variant { page_keys: 64, ..latent(Bf16) },
        Variant { query_heads: 128, page_keys: 16, ..latent(F16) },
        Variant { softcap: Some(50.0), sinks: true, mask: Some(Bool), ..latent(Bf16) },
        latent(F32),
        Variant { dropout: 0.1, ..heads(Bf16, 64) },
    ];
    compile_for_each_target(|target| {
        let paths = variants.iter().flat_map(|variant| Route::new(*variant, target).paths);
        paths.flat_map(|path| path.specs()).chain(super::library::specs()).collect()
    });
}

#[test]
#[ignore = "needs NVRTC, but no GPU"]
fn nvrtc_compiles_each_variant_of_the_backward_pass() {
    let heads = |data_type, size| Variant::new(data_type, 8, 2, size);
    let bent = Variant { softcap: Some(50.0), alibi: true, sinks: true, ..heads(F16, 80) };
    let variants = [
        heads(Bf16, 64),
        heads(Bf16, 128),
        Variant { mask: Some(Bool), dropout: 0.1, ..bent },
        heads(F32, 256),
        Variant { value_size: 7, ..heads(F16, 33) },
    ];
    compile_for_each_target(|target| {
        let methods = variants.iter().map(|&variant| {
            let hoppers = Method::on_hopper(variant).filter(|_| target.on_hopper);
            hoppers.unwrap_or_else(|| Method::general(variant, target))
        });
        methods.flat_map(|method| method.passes()).map(|(_, spec)| spec).collect()
    });
}
