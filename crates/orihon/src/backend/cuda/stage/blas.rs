//! Products with weights through cuBLASLt, with a cached plan for each shape.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as RawHandle, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulPreference_t as Preference, cublasLtMatrixLayout_t as Layout, cublasStatus_t,
    cudaDataType,
};

use crate::backend::cuda::probe;
use crate::device::cuda::libraries::{CUBLAS_LT, Loaded, bind};
use crate::device::cuda::{Address, DeviceBuffer, Gpu, Stream};
use crate::ops::Element;
use crate::{Error, Result};

/// What NVIDIA recommends for Hopper, and more than older cards use.
pub const WORKSPACE_BYTES: usize = 32 << 20;

bind! {
    CUBLAS_LT.chosen();
    cublasLtCreate(out: *mut RawHandle) -> cublasStatus_t;
    cublasLtDestroy(handle: RawHandle) -> cublasStatus_t;
    cublasLtMatrixLayoutCreate(
        out: *mut Layout, kind: cudaDataType, rows: u64, columns: u64, stride: i64
    ) -> cublasStatus_t;
    cublasLtMatrixLayoutDestroy(layout: Layout) -> cublasStatus_t;
    cublasLtMatmulDescCreate(
        out: *mut Operation, compute: sys::cublasComputeType_t, scale: cudaDataType
    ) -> cublasStatus_t;
    cublasLtMatmulDescSetAttribute(
        operation: Operation, name: sys::cublasLtMatmulDescAttributes_t,
        value: *const c_void, bytes: usize
    ) -> cublasStatus_t;
    cublasLtMatmulDescDestroy(operation: Operation) -> cublasStatus_t;
    cublasLtMatmulPreferenceCreate(out: *mut Preference) -> cublasStatus_t;
    cublasLtMatmulPreferenceSetAttribute(
        preference: Preference, name: sys::cublasLtMatmulPreferenceAttributes_t,
        value: *const c_void, bytes: usize
    ) -> cublasStatus_t;
    cublasLtMatmulPreferenceDestroy(preference: Preference) -> cublasStatus_t;
    cublasLtMatmulAlgoGetHeuristic(
        handle: RawHandle, operation: Operation, a: Layout, b: Layout, c: Layout, d: Layout,
        preference: Preference, wanted: c_int,
        results: *mut sys::cublasLtMatmulHeuristicResult_t, found: *mut c_int
    ) -> cublasStatus_t;
    cublasLtMatmul(
        handle: RawHandle, operation: Operation,
        alpha: *const c_void, a: *const c_void, of_a: Layout, b: *const c_void, of_b: Layout,
        beta: *const c_void, c: *const c_void, of_c: Layout, d: *mut c_void, of_d: Layout,
        algorithm: *const sys::cublasLtMatmulAlgo_t, workspace: *mut c_void, bytes: usize,
        stream: sys::cudaStream_t
    ) -> cublasStatus_t;
}

/// Of the copy that is used with this driver, if there is any.
pub fn version(driver: u32) -> Option<(u32, u32)> {
    let of = |copy: &Loaded| {
        // SAFETY: that is its signature.
        let number = unsafe { copy.function::<extern "C" fn() -> usize>("cublasLtGetVersion") }?();
        Some((number as u32 / 10_000, number as u32 % 10_000 / 100))
    };
    of(CUBLAS_LT.choose(|copy| of(copy).is_some_and(|own| probe::suits(own, driver)))?)
}

/// `output[rows, height] (+)= input[rows, width] · weight[height, width]ᵀ`, all row-major.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: usize,
    pub width: usize,
    pub height: usize,
    pub operands: Element,
    pub result: Element,
    pub result_stride: usize,
    pub accumulate: bool,
}

/// One for all models of a card. Destroying it waits for the whole device, which would spoil the
/// capture of another model's graph.
pub struct Handle {
    gpu: Gpu,
    raw: RawHandle,
}

// SAFETY: cuBLASLt's handle may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub struct Blas {
    plans: HashMap<Shape, Plan>,
    handle: Arc<Handle>,
    workspace: DeviceBuffer,
}

// SAFETY: cuBLASLt's handles may move between threads.
unsafe impl Send for Blas {}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of the weight, the input and the result.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// A handle, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> cublasStatus_t);

impl<T> Owned<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> cublasStatus_t,
        destroy: unsafe fn(*mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(create(&mut handle)).map(|()| Self(handle, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle was created, and is destroyed once.
        unsafe { self.1(self.0) };
    }
}

impl Handle {
    /// The probe has found the library.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let (_entered, mut raw) = (gpu.enter()?, ptr::null_mut());
        // SAFETY: the call writes the handle.
        check(unsafe { cublasLtCreate(&mut raw) }).map(|()| Self { gpu: gpu.clone(), raw })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _entered = self.gpu.enter();
        // SAFETY: the handle was created, and is destroyed once.
        unsafe { cublasLtDestroy(self.raw) };
    }
}

impl Blas {
    pub fn new(gpu: &Gpu, handle: Arc<Handle>) -> Result<Self> {
        Ok(Self {
            plans: HashMap::new(),
            handle,
            workspace: DeviceBuffer::new(gpu, WORKSPACE_BYTES)?,
        })
    }

    /// # Safety
    /// The addresses lead to matrices of this shape, aligned to 256 bytes, until the stream has run
    /// the product. All products of one `Blas` go to the same stream, as they share a workspace.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        shape: Shape,
        [weight, input, output]: [Address; 3],
    ) -> Result<()> {
        let plan = match self.plans.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Plan::new(self.handle.raw, shape)?),
        };
        let (alpha, beta) = (1f32, f32::from(shape.accumulate));
        let [weight_layout, input_layout, output_layout] =
            plan.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the caller's promise.
        check(unsafe {
            cublasLtMatmul(
                self.handle.raw,
                plan.operation.0,
                (&raw const alpha).cast(),
                weight as _,
                weight_layout,
                input as _,
                input_layout,
                (&raw const beta).cast(),
                output as _,
                output_layout,
                output as _,
                output_layout,
                &plan.algorithm,
                self.workspace.address() as _,
                WORKSPACE_BYTES,
                stream.raw().cast(),
            )
        })
    }
}

impl Plan {
    /// The library is column-major, so this is `outputᵀ = weight · inputᵀ`, transposing the weight.
    fn new(handle: RawHandle, shape: Shape) -> Result<Self> {
        use sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        use sys::cublasLtMatmulPreferenceAttributes_t::{
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        };
        const TRANSPOSED: u32 = 1;
        // Partial sums of a split product stay in f32, and are added in a fixed order.
        const IN_F32: u32 =
            sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let Shape { rows, width, height, operands, result, result_stride, .. } = shape;
        // SAFETY: the handles are alive, each attribute has its documented type, and the heuristic
        // writes the one result that it counts.
        unsafe {
            let layout = |element, rows: usize, columns: usize, stride: usize| {
                let (rows, columns, stride) = (rows as u64, columns as u64, stride as i64);
                let create = |out| {
                    cublasLtMatrixLayoutCreate(out, data_type(element), rows, columns, stride)
                };
                Owned::new(create, cublasLtMatrixLayoutDestroy)
            };
            let layouts = [
                layout(operands, width, height, width)?,
                layout(operands, width, rows, width)?,
                layout(result, height, rows, result_stride)?,
            ];
            let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            let create = |out| cublasLtMatmulDescCreate(out, compute, cudaDataType::CUDA_R_32F);
            let operation = Owned::new(create, cublasLtMatmulDescDestroy)?;
            let transposed = ptr::from_ref(&TRANSPOSED).cast();
            check(cublasLtMatmulDescSetAttribute(
                operation.0,
                CUBLASLT_MATMUL_DESC_TRANSA,
                transposed,
                4,
            ))?;

            let create = |out| cublasLtMatmulPreferenceCreate(out);
            let preference = Owned::new(create, cublasLtMatmulPreferenceDestroy)?;
            let prefer = |name, value: &[u8]| {
                check(cublasLtMatmulPreferenceSetAttribute(
                    preference.0,
                    name,
                    value.as_ptr().cast(),
                    value.len(),
                ))
            };
            prefer(
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                &(WORKSPACE_BYTES as u64).to_ne_bytes(),
            )?;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &IN_F32.to_ne_bytes())?;

            let ([a, b, c], mut best, mut found) =
                (layouts.each_ref().map(|l| l.0), MaybeUninit::uninit(), 0);
            check(cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation.0,
                a,
                b,
                c,
                c,
                preference.0,
                1,
                best.as_mut_ptr(),
                &mut found,
            ))?;
            if found == 0 {
                return Err(Error::device(format!("cuBLASLt has no algorithm for {shape:?}")));
            }
            Ok(Self { operation, layouts, algorithm: (*best.as_ptr()).algo })
        }
    }
}

fn data_type(element: Element) -> cudaDataType {
    match element {
        Element::F32 => cudaDataType::CUDA_R_32F,
        Element::F16 => cudaDataType::CUDA_R_16F,
        Element::Bf16 => cudaDataType::CUDA_R_16BF,
        Element::Fp8 | Element::Quant(_) => {
            unreachable!("only wide weights come here")
        }
    }
}

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
            Err(Error::out_of_memory("cuBLASLt found no memory"))
        }
        _ => Err(Error::device(format!("cuBLASLt failed with {status:?}"))),
    }
}
