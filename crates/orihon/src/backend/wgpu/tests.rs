use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::attention::Tensors;
use super::attention::backward::{Gradients, Work};
use super::call::Bound;
use super::library::rows;
use super::shader::{Role, Shader};
use super::stage::Wgpu;
use super::stage::design::{Design, Setting};
use crate::attention::{Attention, Batch, Context, DataType, Operands, Plan, Tensor, TensorMut};
use crate::backend::conformance::check_backend;
use crate::backend::library::Direction;
use crate::backend::{Backend, Stage, StageOptions};
use crate::device::wgpu::{Abilities, Adapter, Matrices};
use crate::ops::attention::{Place, Variant, View};
use crate::ops::{Element, Op, Pool, Pooling, Program};
use crate::{Device, Error, ErrorKind, Result};

const PLAIN: Abilities = Abilities {
    binding_bytes: 128 << 20,
    f16: false,
    subgroups: false,
    wide_groups: false,
    matrices: None,
};
const ONLY_F16: Abilities = Abilities { f16: true, ..PLAIN };

/// Notes the shaders of each program, and runs none.
struct Collector(Abilities, Mutex<HashSet<Shader>>);

impl Backend for Collector {
    fn describe(&self) -> String {
        "a collector".into()
    }

    fn is_invariant(&self) -> bool {
        false
    }

    fn cache_types(&self) -> &'static [Element] {
        &[Element::F16, Element::Bf16, Element::F32]
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(0)
    }

    fn prefix_cost(&self) -> f64 {
        1.0
    }

    fn prepare(&self, program: &Program, options: &StageOptions) -> Result<Box<dyn Stage>> {
        let (mut program, kv_type) = (program.clone(), options.kv_type.unwrap_or(Element::F16));
        let pool = Op::Pool(Pool { norm: None, pooling: Pooling::Mean });
        program.ops.extend(program.head().is_none().then_some(pool));
        let setting = Setting { abilities: self.0, rows: 64, kv_type, deterministic: false };
        let launches = Design::new(&program, setting).launches;
        self.1.lock().unwrap().extend(launches.into_iter().map(|launch| launch.call.shader));
        Err(Error::invalid("it only collects"))
    }
}

fn all_shaders(abilities: Abilities) -> HashSet<Shader> {
    let collector = Collector(abilities, Mutex::default());
    check_backend(&collector, &|_| true, &mut |_| {});
    let mut shaders = collector.1.into_inner().unwrap();
    for data_type in [DataType::F32, DataType::F16, DataType::Bf16, DataType::Fp8] {
        let own = &Bound { view: View::dense(Place::Host, 0, data_type, [1; 4]), buffer: () };
        let mut calls = rows::merge(&[[own.clone(), own.clone()]], (own, Some(own)), ());
        calls.push(rows::transfer([own; 2], (), Direction::Store));
        calls.extend([rows::copy([own; 2], (), 1), rows::largest(own, ())]);
        shaders.extend(calls.into_iter().map(|(call, _)| call.shader));
    }
    for size in [64, 128, 256] {
        shaders.extend(backward_shaders(size));
    }
    shaders
}

fn backward_shaders(size: usize) -> impl Iterator<Item = Shader> {
    let own = Bound { view: View::dense(Place::Host, 0, DataType::F32, [1; 4]), buffer: () };
    let (given, maybe) = (|| own.clone(), || Some(own.clone()));
    let tensors = Tensors {
        queries: given(),
        keys: given(),
        values: given(),
        output: given(),
        log_sums: maybe(),
        mask: maybe(),
        slopes: maybe(),
        sinks: maybe(),
        seed: 0,
        plan: (),
        partials: (),
        role: Role::ReadBesideWriter,
    };
    let gradients = Gradients { rows: [(); 4].map(|()| given()), sinks: maybe() };
    let variant = Variant { dropout: 0.5, ..Variant::new(DataType::F32, 1, 1, size) };
    Work::default().calls(&variant, &tensors, &gradients).into_iter().map(|(call, _)| call.shader)
}

fn wgsl_files(folder: &Path) -> Vec<String> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| match path.extension() {
        None => wgsl_files(&path),
        Some(kind) if kind == "wgsl" => vec![std::fs::read_to_string(path).unwrap()],
        Some(_) => Vec::new(),
    };
    paths.flat_map(read).collect()
}

/// Gives its bytes of workgroup memory.
fn translate(shader: &Shader, subgroups: bool) -> u32 {
    let (wgsl, name) = (shader.text(subgroups).wgsl, shader.name);
    let module = naga::front::wgsl::parse_str(&wgsl);
    let module = module.unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&wgsl)));
    let validate = |capabilities: Capabilities| {
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
        info.unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&wgsl)))
    };
    let is_for_metal = shader.files.iter().all(|file| !file.contains("coop_mat16x16"));
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let info = validate(msl::supported_capabilities());
    if is_for_metal {
        msl::write_string(&module, &info, &options, &Default::default()).expect(name);
    }
    // DX12 has no cooperative matrices in wgpu.
    if name != "matrices" {
        let has_f16 = wgsl.contains("enable f16;");
        let shader_model = if has_f16 { hlsl::ShaderModel::V6_2 } else { hlsl::ShaderModel::V6_0 };
        let options = hlsl::Options { shader_model, ..Default::default() };
        let (info, pipeline) = (validate(hlsl::supported_capabilities()), Default::default());
        let mut writer = hlsl::Writer::new(String::new(), &options, &pipeline);
        let mut entries = writer.write(&module, &info, None).expect(name).entry_point_names;
        entries.remove(0).expect(name);
    }
    let globals = module.global_variables.iter().filter(|(handle, global)| {
        global.space == naga::AddressSpace::WorkGroup
            && !info.get_entry_point(0)[*handle].is_empty()
    });
    globals.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx())).sum()
}

#[test]
fn every_shader_translates_to_metal_and_hlsl_and_fits_its_workgroup_memory() {
    let with = |side, teams| Abilities {
        f16: true,
        wide_groups: true,
        subgroups: true,
        matrices: Some(Matrices { side, teams }),
        ..PLAIN
    };
    let (mut done, mut lines) = (HashSet::new(), HashSet::new());
    for abilities in [PLAIN, ONLY_F16, with(8, 8), with(16, 8), with(16, 4)] {
        // One of each kind is enough with subgroups.
        let mut kinds = HashSet::new();
        for shader in all_shaders(abilities) {
            if done.insert(shader.clone()) | kinds.insert(shader.name) {
                let matrices = abilities.matrices.filter(|_| shader.name == "matrices");
                let most = matrices.map_or(32 << 10, Matrices::shared_bytes);
                let bytes = translate(&shader, abilities.subgroups) as usize;
                assert!(
                    bytes <= most,
                    "{} takes {bytes} bytes: {:?}",
                    shader.name,
                    shader.constants
                );
                lines.extend(shader.text(abilities.subgroups).wgsl.lines().map(String::from));
            }
        }
    }
    for file in wgsl_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/wgpu")) {
        let comment = file.lines().find(|line| line.starts_with("//")).unwrap();
        let is_used =
            ["keys", "output"].iter().any(|name| lines.contains(&comment.replace('$', name)));
        assert!(is_used, "no shader has the file that begins: {comment}");
    }
}

fn backend(change: impl FnOnce(Abilities) -> Abilities) -> Wgpu {
    let adapter = Adapter::numbered(0).unwrap();
    Wgpu::new(change(adapter.abilities().unwrap()), adapter, 2).unwrap()
}

/// `ORIHON_CASES` narrows it to the cases whose names contain that.
fn conforms(backend: &Wgpu, wanted: impl Fn(&str) -> bool) {
    let (filter, began) = (std::env::var("ORIHON_CASES").unwrap_or_default(), Instant::now());
    let (mut count, mut failed) = (0, Vec::new());
    check_backend(backend, &|name| wanted(name) && name.contains(&filter), &mut |check| {
        println!("{:.1?} {}: {:?}", began.elapsed(), check.name, check.outcome);
        count += 1;
        failed.extend(check.outcome.is_err().then_some(check.name));
    });
    assert!(count > 0 && failed.is_empty(), "of {count} on {}: {failed:#?}", backend.describe());
}

/// A software driver takes seconds to compile each case, so it gets only the `chief` kinds.
fn conforms_in(backend: &Wgpu, chief: &[&str], further: &[&str]) {
    let names = RefCell::new(Vec::new());
    let note = |name: &str| {
        names.borrow_mut().push(name.to_string());
        false
    };
    check_backend(backend, &note, &mut drop);
    for kind in chief.iter().chain(further) {
        assert!(names.borrow().iter().any(|name| name.contains(kind)), "no case has {kind:?}");
    }
    let further = if Adapter::numbered(0).unwrap().is_software() { &[] } else { further };
    conforms(backend, |name| chief.iter().chain(further).any(|kind| name.contains(kind)));
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_conforms() {
    conforms(&backend(|own| own), |_| true);
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_conforms_with_no_optional_feature() {
    let chief = [
        "f16, 72 by",
        "product, q8_0",
        "product, fp8 with scales for tiles",
        "layers, q4_k",
        "experts in groups",
        "draws, 403",
        "recurrent layers",
    ];
    conforms_in(&backend(|_| PLAIN), &chief, &["gated product", "whole layers"]);
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12, with f16"]
fn wgpu_conforms_with_f16_and_no_cooperative_matrices() {
    let chief = ["gated product, bf16", "experts in groups,"];
    conforms_in(&backend(|_| ONLY_F16), &chief, &["whole layers"]);
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_conforms_with_matrices_larger_than_a_buffer() {
    let kinds =
        ["embedding", "576 by 160", "stacked product of q", "scales for tiles", "a shared one"];
    let small = backend(|own| Abilities { binding_bytes: 48 << 10, ..own });
    conforms_in(&small, &kinds, &[]);
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_reports_a_device_that_is_lost_at_any_moment() {
    for milliseconds in [0, 30, 100, 300] {
        let (backend, mut outcome) = (backend(|own| own), Ok(String::new()));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(milliseconds));
                backend.kernels.gpu.device.destroy();
            });
            while outcome.is_ok() {
                let is_wanted = |name: &str| name.contains("blocks that move and sleep");
                check_backend(&backend, &is_wanted, &mut |check| outcome = check.outcome);
            }
        });
        assert!(outcome.as_ref().is_err_and(|cause| cause.contains("lost")), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs a driver for Vulkan, Metal or DX12"]
fn wgpu_refuses_buffers_that_it_cannot_bind() {
    let adapter = Adapter::numbered(0).unwrap();
    let mut gpu = adapter.open(PLAIN).unwrap();
    let (good, unbindable) = (gpu.storage(4096).unwrap(), gpu.readback(4096).unwrap());
    gpu.abilities.binding_bytes = 1024;
    let context = Context::of(super::library(gpu).unwrap());
    let attention = Attention::new(DataType::F32, 1, 1, 8).deterministic();
    for (buffer, keys, cause) in [
        (&good, 33, "keys spans 1.0 KiB"),
        (&unbindable, 1, "keys: its buffer lacks the usage STORAGE"),
        (&good, 129, "the buffer has 4096"),
    ] {
        let mut plan = Plan::new(&context, &attention, &Batch::dense(1, 1, keys)).unwrap();
        let cache = Tensor::on_wgpu_30(DataType::F32, buffer, 0, &[keys, 1, 8]);
        let queries = Tensor::on_wgpu_30(DataType::F32, &good, 0, &[8]);
        let output = TensorMut::on_wgpu_30(DataType::F32, &good, 2048, &[8]);
        let error = plan.run(Operands::new(queries, cache, cache, output)).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
}
