//! The adapters that wgpu finds, and what each can do.

use std::path::Path;
use std::sync::{Arc, LazyLock, OnceLock};

use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::{Backend, Backends, DeviceType, Features, Limits};

use super::{Gpu, budget};
use crate::bytes::Bytes;
use crate::device::host;
use crate::{Error, Result};

const ADVICE: &str = "install the GPU's driver; on Linux that includes Vulkan's loader and a \
                          driver for it, such as the packages libvulkan1 and mesa-vulkan-drivers. \
                      DX12 also needs dxcompiler.dll";
/// They are experimental in wgpu, and a driver may get them wrong.
pub const NO_MATRICES: &str = "ORIHON_NO_COOPERATIVE_MATRICES";
const LEAST_SHARED_BYTES: u32 = 32 << 10;
const LEAST_BINDINGS: u32 = 10;
const LEAST_THREADS: u32 = 256;
/// Larger buffers get an allocation of their own, so that freeing them frees it.
const SHARED_ALLOCATION_BYTES: u64 = 4 << 20;
const MATRIX_FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

pub struct Adapter {
    /// As in `wgpu:N`.
    pub number: usize,
    info: wgpu::AdapterInfo,
    raw: wgpu::Adapter,
}

/// All that shaders are chosen and sized by.
#[derive(Debug, Clone, Copy)]
pub struct Abilities {
    /// The most of one buffer that a shader can reach.
    pub binding_bytes: usize,
    pub f16: bool,
    pub subgroups: bool,
    /// Whether any workgroup may have 512 threads.
    pub wide_groups: bool,
    pub matrices: Option<Matrices>,
}

/// Cooperative matrices of f16, with sums in f32.
#[derive(Debug, Clone, Copy)]
pub struct Matrices {
    /// Their rows and columns.
    pub side: usize,
    /// The fewest subgroups that 256 threads make.
    pub teams: usize,
}

/// Never dropped. That would unload the drivers, and NVIDIA's leave destructors behind that crash
/// any thread which used them when it ends.
static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
    let mut descriptor = wgpu::InstanceDescriptor {
        backends: Backends::PRIMARY,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    // The older compiler refuses barriers that it cannot prove to be uniform.
    descriptor.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::default_dynamic_dxc();
    wgpu::Instance::new(descriptor)
});

/// The best first: discrete GPUs, then integrated ones, and software last.
pub fn adapters() -> Vec<Adapter> {
    let mut found = pollster::block_on(INSTANCE.enumerate_adapters(Backends::PRIMARY));
    found.sort_by_cached_key(|adapter| {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        };
        (kind, info.backend == Backend::Dx12)
    });
    let numbered =
        |(number, raw): (_, wgpu::Adapter)| Adapter { number, info: raw.get_info(), raw };
    found.into_iter().enumerate().map(numbered).collect()
}

/// Looking for adapters loads every driver, which is slow. Linux can rule them out sooner.
pub fn may_have_hardware() -> bool {
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    !cfg!(target_os = "linux") || nodes.iter().any(|node| Path::new(node).exists())
}

impl Matrices {
    /// For the tiles of both factors, and a matrix of sums for each team.
    pub fn shared_bytes(self) -> usize {
        (26 << 10) + self.teams * self.side * self.side * 4
    }
}

impl Abilities {
    /// Or else what is lacking.
    pub fn of(limits: &Limits, features: Features) -> Result<Self, String> {
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        for (has, least, what) in [
            (limits.max_compute_workgroup_storage_size, LEAST_SHARED_BYTES, "bytes in a workgroup"),
            (limits.max_storage_buffers_per_shader_stage, LEAST_BINDINGS, "buffers in a shader"),
            (threads, LEAST_THREADS, "threads in a workgroup"),
        ] {
            if has < least {
                return Err(format!("allows {has} {what}, and the kernels need {least}"));
            }
        }
        let reach = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        Ok(Self {
            binding_bytes: reach.min(i32::MAX as u64) as usize & !255,
            f16: features.contains(Features::SHADER_F16),
            subgroups: features.contains(Features::SUBGROUP),
            wide_groups: threads >= 2 * LEAST_THREADS,
            matrices: None,
        })
    }
}

impl Adapter {
    pub const ADVICE: &str = ADVICE;

    pub fn numbered(number: usize) -> Result<Self> {
        let mut all = adapters();
        match all.len() {
            0 => Err(Error::device(format!("wgpu finds no adapter: {ADVICE}"))),
            count if number < count => Ok(all.swap_remove(number)),
            count => Err(Error::device(format!("there is no wgpu:{number}: wgpu finds {count}"))),
        }
    }

    pub fn name(&self) -> String {
        format!("{} (wgpu:{}, {})", self.info.name, self.number, self.info.backend)
    }

    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    pub fn shares_the_host(&self) -> bool {
        self.is_software() || self.info.device_type == DeviceType::IntegratedGpu
    }

    pub fn abilities(&self) -> Result<Abilities> {
        let lacking = |lack| Error::device(format!("{} {lack}", self.name()));
        let plain = Abilities::of(&self.raw.limits(), self.raw.features()).map_err(lacking)?;
        // Metal allows a pipeline fewer threads the more registers it needs, and wgpu does not ask.
        let wide_groups = plain.wide_groups && self.info.backend != Backend::Metal;
        Ok(Abilities { wide_groups, matrices: self.matrices(), ..plain })
    }

    /// Its kind and features, for people.
    pub fn summary(&self) -> String {
        let kind = match self.info.device_type {
            DeviceType::DiscreteGpu => "discrete",
            DeviceType::IntegratedGpu => "integrated",
            DeviceType::VirtualGpu | DeviceType::Other => "virtual",
            DeviceType::Cpu => "software",
        };
        let mut words = vec![self.info.name.clone(), self.info.backend.to_string(), kind.into()];
        words.extend(self.free_bytes().ok().map(|bytes| format!("{} free", Bytes(bytes))));
        let features = [(Features::SHADER_F16, "f16"), (Features::SUBGROUP, "subgroups")];
        let present = features.iter().filter(|(feature, _)| self.raw.features().contains(*feature));
        words.extend(present.map(|(_, name)| name.to_string()));
        words.extend(self.matrices().map(|own| format!("cooperative matrices of {}", own.side)));
        let reach = self.abilities().ok().map(|own| Bytes(own.binding_bytes));
        words.extend(reach.map(|bytes| format!("buffers of {bytes}")));
        words.join(", ")
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let own = budget::free_bytes(&self.raw).filter(|_| !self.is_software());
        let host = self.shares_the_host().then(host::available_bytes);
        let unknown = || Error::device(format!("{} does not report its memory", self.name()));
        own.into_iter().chain(host).min().ok_or_else(unknown)
    }

    /// Opens it with `abilities`, which are its own or fewer.
    pub fn open(&self, abilities: Abilities) -> Result<Gpu> {
        let mut required_features = Features::empty();
        required_features.set(MATRIX_FEATURES, abilities.matrices.is_some());
        required_features.set(Features::SHADER_F16, abilities.f16);
        required_features.set(Features::SUBGROUP, abilities.subgroups);
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: self.raw.limits(),
            // SAFETY: the only such feature is cooperative matrices, which stay within their arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: SHARED_ALLOCATION_BYTES
                    ..SHARED_ALLOCATION_BYTES,
            },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(self.raw.request_device(&descriptor))
            .map_err(|cause| Error::device(format!("cannot open {}: {cause}", self.name())))?;
        let loss = Arc::new(OnceLock::new());
        let noted = loss.clone();
        device.set_device_lost_callback(move |reason, words| {
            _ = noted.set(if words.is_empty() { format!("{reason:?}") } else { words });
        });
        Ok(Gpu { device, queue, abilities, loss: Some(loss) })
    }

    fn matrices(&self) -> Option<Matrices> {
        if std::env::var_os(NO_MATRICES).is_some() {
            return None;
        }
        let all = self.raw.cooperative_matrix_properties();
        let square = all.iter().filter(|own| {
            let is_square = own.m_size == own.n_size && own.m_size == own.k_size;
            is_square && (own.ab_type, own.cr_type) == (F16, F32) && [8, 16].contains(&own.m_size)
        });
        // Metal reports the sizes of all its GPUs, and Apple's own have 32.
        let is_apples = self.info.backend == Backend::Metal && cfg!(target_arch = "aarch64");
        let widest = if is_apples { 32 } else { self.info.subgroup_max_size };
        let teams = (LEAST_THREADS / widest.max(32)) as usize;
        let room = self.raw.limits().max_compute_workgroup_storage_size as usize;
        let usable = square.map(|own| Matrices { side: own.m_size as usize, teams });
        let best = usable.filter(|own| own.shared_bytes() <= room).max_by_key(|own| own.side);
        best.filter(|_| self.raw.features().contains(MATRIX_FEATURES) && teams >= 4)
    }
}
