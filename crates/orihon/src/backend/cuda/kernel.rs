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
}

impl Spec {
    pub fn new(sources: &[&'static str], entry: &'static str, threads: usize) -> Self {
        Self { entry, sources: sources.to_vec(), defines: Vec::new(), threads, shared_bytes: 0 }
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
        let what = format!("loading the kernel {}", spec.entry);
        let name = CString::new(spec.entry).expect("a name holds no NUL");
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the cubin is whole, and each call writes its handle.
        unsafe {
            let module = output(&what, |out| sys::cuModuleLoadData(out, cubin.as_ptr().cast()))?;
            let mut kernel = Self { gpu: gpu.clone(), module, function: ptr::null_mut(), spec };
            kernel.function =
                output(&what, |out| sys::cuModuleGetFunction(out, module, name.as_ptr()))?;
            let shared = kernel.spec.shared_bytes as i32;
            check(&what, sys::cuFuncSetAttribute(kernel.function, attribute, shared))
                .map(|()| kernel)
        }
    }

    /// Does nothing for an empty grid.
    ///
    /// # Safety
    /// `A` is laid out as the kernel's argument, and what its addresses lead to is valid for this
    /// grid until the stream has run it.
    pub unsafe fn launch<A>(&self, stream: &Stream, grid: [usize; 2], arguments: &A) -> Result<()> {
        let [x, y] = grid.map(|blocks| blocks as u32);
        if x == 0 || y == 0 {
            return Ok(());
        }
        let mut pointers = [ptr::from_ref(arguments).cast_mut().cast()];
        let (threads, shared) = (self.spec.threads as u32, self.spec.shared_bytes as u32);
        let (arguments, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        let status = unsafe {
            sys::cuLaunchKernel(
                self.function,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared,
                stream.raw(),
                arguments,
                extra,
            )
        };
        check(self.spec.entry, status)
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
    architecture: String,
    loaded: Mutex<HashMap<Spec, Arc<Kernel>>>,
}

impl Kernels {
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, target: Target) -> Self {
        let (gpu, nvrtc, architecture) = (gpu.clone(), nvrtc.clone(), target.architecture());
        Self { gpu, nvrtc, architecture, loaded: Mutex::default() }
    }

    /// Compiles whichever of `specs` are neither loaded nor cached on disk, all at once.
    pub fn load(&self, specs: &[Spec]) -> Result<Vec<Arc<Kernel>>> {
        thread::scope(|scope| {
            let mut compilers = HashMap::new();
            for spec in specs.iter().filter(|spec| !self.loaded().contains_key(spec)) {
                let compile = || self.nvrtc.cubin(spec, &self.architecture);
                compilers.entry(spec).or_insert_with(|| scope.spawn(compile));
            }
            for (spec, compiler) in compilers {
                let cubin =
                    compiler.join().map_err(|_| Error::device("NVRTC's bindings panicked"))??;
                let kernel = Arc::new(Kernel::load(&self.gpu, spec.clone(), &cubin)?);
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
