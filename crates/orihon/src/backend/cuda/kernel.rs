//! Kernels: what to compile, and how to launch it.

use std::collections::HashMap;
use std::ffi::CString;
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{ptr, thread};

use cudarc::driver::sys;

use super::Target;
use super::compile::Nvrtc;
use crate::device::cuda::{Address, Gpu, Stream, check, output};
use crate::lock::lock;
use crate::ops::attention::{DataType, View};
use crate::{Error, Result};

/// One entry point of a `.cu` file, under some compile-time constants.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Spec {
    pub entry: &'static str,
    /// In the order in which they follow `common.cuh`.
    sources: Vec<&'static str>,
    defines: Vec<(&'static str, String)>,
    threads: usize,
    /// Dynamic shared memory. The kernel asserts that its needs fit `SHARED_BYTES`.
    pub shared_bytes: usize,
    early: bool,
}

impl Spec {
    pub fn new(sources: &[&'static str], entry: &'static str, threads: usize) -> Self {
        let (sources, defines) = (sources.to_vec(), Vec::new());
        Self { entry, sources, defines, threads, shared_bytes: 0, early: false }
    }

    pub fn define(mut self, name: &'static str, value: impl ToString) -> Self {
        self.defines.push((name, value.to_string()));
        self
    }

    /// Defines `name` as the struct of `common.cuh` that handles a format.
    pub fn format(self, name: &'static str, data_type: DataType) -> Self {
        self.define(name, format!("{data_type:?}"))
    }

    pub fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }.define("SHARED_BYTES", shared_bytes)
    }

    /// For a kernel that calls `await_earlier`.
    pub fn early(self) -> Self {
        Self { early: true, ..self }
    }

    /// All that the compiler sees.
    pub fn text(&self) -> String {
        let mut text = format!("#define THREADS {}\n", self.threads);
        self.defines.iter().for_each(|(name, value)| _ = writeln!(text, "#define {name} {value}"));
        text + include_str!("common.cuh") + "#line 1\n" + &self.sources.join("#line 1\n")
    }
}

/// As in `common.cuh`. The default is null.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Strided {
    start: Address,
    strides: [u64; 3],
}

impl Strided {
    /// Leads to a row by the first three axes.
    pub fn rows(view: &View) -> Self {
        Self { start: view.address, strides: [0, 1, 2].map(|axis| view.strides[axis] as u64) }
    }

    /// Leads to a number by the last three axes.
    pub fn numbers(view: &View) -> Self {
        Self { start: view.address, strides: [1, 2, 3].map(|axis| view.strides[axis] as u64) }
    }
}

/// A loaded kernel. Each takes one struct of arguments.
pub struct Kernel {
    gpu: Gpu,
    module: sys::CUmodule,
    function: sys::CUfunction,
    spec: Spec,
}

// SAFETY: the driver's handles may be used from any thread, and are not changed after loading.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    fn load(gpu: &Gpu, spec: Spec, cubin: &[u8]) -> Result<Self> {
        use sys::CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_BYTES,
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as SHARED_PERCENT,
        };
        let what = format!("loading the kernel {}", spec.entry);
        let name = CString::new(spec.entry).expect("a name holds no NUL");
        // SAFETY: the cubin is whole, and each call writes its handle.
        unsafe {
            let module = output(&what, |out| sys::cuModuleLoadData(out, cubin.as_ptr().cast()))?;
            let mut kernel = Self { gpu: gpu.clone(), module, function: ptr::null_mut(), spec };
            kernel.function =
                output(&what, |out| sys::cuModuleGetFunction(out, module, name.as_ptr()))?;
            let set = |name, to| check(&what, sys::cuFuncSetAttribute(kernel.function, name, to));
            set(SHARED_BYTES, kernel.spec.shared_bytes as i32)?;
            // Kernels share a multiprocessor only if they agree on how its memory is divided.
            if kernel.spec.early {
                set(SHARED_PERCENT, 100)?;
            }
            Ok(kernel)
        }
    }

    /// Does nothing for an empty grid.
    ///
    /// # Safety
    /// `A` is laid out as the kernel's argument, and what its addresses lead to is valid for this
    /// grid until the stream has run it.
    pub unsafe fn launch<A>(&self, stream: &Stream, grid: [usize; 2], arguments: &A) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_as(self.spec.early, stream, grid, arguments) }
    }

    /// Unless it is `early`, it starts only when all before it has ended.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_as<A>(
        &self,
        early: bool,
        stream: &Stream,
        [x, y]: [usize; 2],
        arguments: &A,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        if x == 0 || y == 0 {
            return Ok(());
        }
        let mut overlap = sys::CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: 1,
            blockDimX: self.spec.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.spec.shared_bytes as u32,
            hStream: stream.raw(),
            attrs: &raw mut overlap,
            numAttrs: (early && self.spec.early).into(),
        };
        let mut pointers = [ptr::from_ref(arguments).cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        check(self.spec.entry, unsafe {
            sys::cuLaunchKernelEx(&config, self.function, pointers.as_mut_ptr(), ptr::null_mut())
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is this kernel's own.
        self.gpu.release(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}

/// The kernels that were loaded into one context.
pub struct Kernels {
    gpu: Gpu,
    nvrtc: Nvrtc,
    target: Target,
    loaded: Mutex<HashMap<Spec, Arc<Kernel>>>,
}

impl Kernels {
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, target: Target) -> Self {
        Self { gpu: gpu.clone(), nvrtc: nvrtc.clone(), target, loaded: Mutex::default() }
    }

    /// Compiles whichever of `specs` are neither loaded nor cached on disk, all at once.
    pub fn load(&self, specs: &[Spec]) -> Result<Vec<Arc<Kernel>>> {
        thread::scope(|scope| {
            let mut compilers = HashMap::new();
            for spec in specs.iter().filter(|spec| !self.loaded().contains_key(spec)) {
                let compile = || self.nvrtc.cubin(spec, &self.target.architecture());
                compilers.entry(spec).or_insert_with(|| scope.spawn(compile));
            }
            for (spec, compiler) in compilers {
                let cubin =
                    compiler.join().map_err(|_| Error::device("NVRTC's bindings panicked"))??;
                let early = spec.early && self.target.capability >= 90;
                let kernel =
                    Arc::new(Kernel::load(&self.gpu, Spec { early, ..spec.clone() }, &cubin)?);
                self.loaded().entry(spec.clone()).or_insert(kernel);
            }
            Ok(specs.iter().map(|spec| self.get(spec)).collect())
        })
    }

    /// `spec` is one of those that were loaded.
    pub fn get(&self, spec: &Spec) -> Arc<Kernel> {
        self.loaded()[spec].clone()
    }

    fn loaded(&self) -> MutexGuard<'_, HashMap<Spec, Arc<Kernel>>> {
        lock(&self.loaded)
    }
}
