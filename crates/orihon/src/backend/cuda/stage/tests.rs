//! What can be checked of a stage without a card.

use std::collections::HashSet;

use super::buffers::STEP_ROWS;
use super::cache::Shape;
use super::design::{Design, Setting};
use super::kernel::Spec;
use super::pipeline::Pipeline;
use super::placement::Placement;
use super::preparation::{Order, Treatment};
use super::product::{Curve, Flavour, Packed, Packing, Storage, Tiled, Widener};
use super::{Target, reading, support};
use crate::backend::cuda::tests::compile_for_each_target;
use crate::checkpoint::Checkpoint;
use crate::ops::Element::{self, Bf16, F16, Fp8};
use crate::ops::attention::DataType;
use crate::ops::quant::Quant;
use crate::ops::{Form, Norm, Op, Program};

const SETTING: Setting = Setting { target: Target::H100, deterministic: false, rows: STEP_ROWS };

fn program(fixture: &str) -> Program {
    let path = crate::testing::fixture(fixture);
    crate::model::build(&Checkpoint::open(path.to_str().unwrap(), &|_| {}).unwrap())
        .unwrap()
        .program
}

fn specs_of(fixture: &str, cache: Element, target: Target) -> Vec<Spec> {
    let program = &program(fixture);
    let placement = &Placement::new(program, target);
    let shapes = &Shape::all(program, placement.element, cache);
    Pipeline::specs(Design { program, placement, shapes, setting: Setting { target, ..SETTING } })
}

/// Each format, curve and kernel, but not each combination.
fn products(target: Target) -> Vec<Spec> {
    let curves = [Curve::Silu, Curve::Gelu, Curve::TanhGelu, Curve::Clamped];
    let flavour = |storage, turn: usize| Flavour {
        storage,
        curve: curves[turn / 3 % 4],
        grouped: turn % 3 == 2,
    };
    let mut specs = Vec::new();
    for (turn, packing) in Quant::ALL.iter().copied().map(Packing).enumerate() {
        let sizes = Packed::specs(packing, flavour(Storage::Packed(packing), turn), target);
        specs.push(sizes.get(turn % 5).cloned().unwrap_or_else(|| Widener::spec(packing)));
    }
    if target.on_hopper {
        let [rows, panels] = [false, true].map(|panel_scales| Storage::Fp8 { panel_scales });
        let tiled = |storage, turn, format| Tiled::specs(flavour(storage, turn), format);
        specs
            .extend([0, 2].into_iter().flat_map(|turn| tiled(Storage::Wide, turn, DataType::Bf16)));
        specs.extend(tiled(Storage::Wide, 3, DataType::F16).step_by(3));
        for (storage, turn) in [(rows, 6), (panels, 9), (rows, 8), (panels, 11)] {
            specs.extend(tiled(storage, turn, DataType::Bf16).step_by(3 - turn % 3 / 2));
        }
    }
    specs
}

fn experts(program: &mut Program) -> &mut crate::ops::Experts {
    let own = |op| if let &mut Op::Experts(ref mut op) = op { Some(&mut **op) } else { None };
    program.ops.iter_mut().find_map(own).unwrap()
}

#[test]
#[ignore = "needs NVRTC, but no GPU"]
fn nvrtc_compiles_every_kernel_of_a_step() {
    let norm = Norm::rms(Vec::new(), 0.0);
    let plain = Treatment::new(DataType::F32, DataType::Fp8, 8192);
    let mut mixture = program("mixtral");
    let [one, each] = [Order::One(&[0]), Order::OfExperts(experts(&mut mixture), 0)].map(Some);
    let preparations = [
        Treatment { norm: Some(&norm), order: one, output: DataType::Bf16, ..plain },
        Treatment { norm: Some(&norm), order: each, scatters: true, ..plain },
        Treatment { order: each, ..Treatment::new(DataType::Bf16, DataType::Bf16, 768) },
        Treatment { norm: Some(&norm), scatters: true, ..plain },
        Treatment::new(DataType::Bf16, DataType::Fp8, 28672),
    ];
    let fixtures = [
        ("bert", F16),
        ("deepseek_v3", Fp8),
        ("gemma4", Bf16),
        ("gemma4_moe", Bf16),
        ("qwen3_5_moe.gguf", Bf16),
    ];
    compile_for_each_target(|target| {
        let whole = fixtures.iter().flat_map(|&(fixture, cache)| specs_of(fixture, cache, target));
        let mut specs = Vec::from_iter(whole.filter(|spec| spec.entry != "multiply_tiles"));
        specs.extend(preparations.iter().flat_map(Treatment::spec).chain([reading::spec(Bf16)]));
        specs.extend(products(target));
        let mut seen = HashSet::new();
        specs.retain(|spec| seen.insert(spec.clone()));
        specs
    });
}

#[test]
fn what_the_kernels_cannot_take_is_refused_by_name() {
    let refusal = |fixture, kv_type, change: fn(&mut Program)| {
        let mut program = program(fixture);
        assert!(support::check(&program, SETTING, None).is_ok());
        change(&mut program);
        support::check(&program, SETTING, kv_type).unwrap_err().to_string()
    };
    let cases = [
        (refusal("bert", Some(Fp8), |_| {}), "cannot attend in fp8"),
        (refusal("llama", None, |own| own.groups[0].head_size = 320), "up to 256, not 320"),
        (refusal("qwen3_5", None, |own| own.groups[0].head_size = 20), "recurrent head's size"),
        (
            refusal("deepseek_v3", None, |own| {
                own.groups[0].form = Form::Latent { value_size: 520 }
            }),
            "a latent is a multiple of 8 up to 512, not 520",
        ),
        (refusal("mixtral", None, |own| experts(own).routing.chosen = 33), "at most 32 experts"),
        (
            refusal("mixtral", None, |own| {
                let mut linears = own.ops.iter_mut().flat_map(Op::linears_mut);
                linears.find(|own| own.is_router()).unwrap().input_order = Some(Vec::new())
            }),
            "(g_idx)",
        ),
    ];
    for (message, cause) in cases {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn routers_and_positions_in_f32_leave_an_f16_file_in_f16_unless_it_is_gemma() {
    for (fixture, element) in [("mixtral", F16), ("gpt2", F16), ("gemma4_moe", Bf16)] {
        let mut program = program(fixture);
        for op in &mut program.ops {
            match op {
                Op::Embed(op) if op.by == crate::ops::Lookup::Token => {
                    op.table = op.table.converted(F16)
                }
                Op::Head(head) => head.weight = head.weight.converted(F16),
                _ => {}
            }
            for linear in op.linears_mut().into_iter().filter(|linear| !linear.is_router()) {
                linear.weights.iter_mut().for_each(|weight| *weight = weight.converted(F16));
            }
        }
        assert!(program.matrices().any(|matrix| matrix.element != F16));
        assert_eq!(Placement::new(&program, Target::H100).element, element);
    }
}
