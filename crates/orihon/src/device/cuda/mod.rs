//! Owned handles on the CUDA driver. Nothing here may be called before [`cards`] has succeeded,
//! since the bindings panic when the driver's library is absent.

pub mod libraries;
mod memory;
mod pages;
mod stream;
mod tensor_map;

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
pub use memory::{Address, DeviceBuffer, PinnedBuffer};
pub use pages::GpuSpace;
pub use stream::{Event, Graph, Stream};
pub use tensor_map::{Axis, TensorMap};

use crate::{Error, Result};

/// A caller's context, or a card's primary one, which other libraries in the process share.
#[derive(Clone)]
pub struct Gpu(Arc<Context>);

struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
    retained: bool,
}

/// Keeps a context current on this thread, and then puts back the one before.
pub struct Entered(PhantomData<*mut ()>);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above; the driver locks for itself.
unsafe impl Sync for Context {}

/// What a card is. Reading it starts no context.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    pub number: usize,
    pub name: String,
    /// 90 for compute capability 9.0.
    pub capability: u32,
    pub memory_bytes: usize,
    pub multiprocessors: usize,
    /// The most shared memory of one block.
    pub shared_bytes: usize,
    pub has_virtual_memory: bool,
}

/// The driver's CUDA version, as 13020 for 13.2, and its cards.
pub fn cards() -> Result<(u32, Vec<Card>)> {
    if libraries::driver().is_none() {
        return Err(Error::device("the NVIDIA driver's library (libcuda) was not found"));
    }
    // SAFETY: the library is loaded, and each pointer is valid for its one value.
    let (version, count) = unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => {
                return Err(Error::device("the NVIDIA driver sees no GPU"));
            }
            status => check("starting the NVIDIA driver", status)?,
        }
        (
            output("asking for the driver's version", |out| sys::cuDriverGetVersion(out))?,
            output("counting GPUs", |out| sys::cuDeviceGetCount(out))?,
        )
    };
    Ok((version as u32, (0..count).map(card).collect::<Result<_>>()?))
}

fn card(number: i32) -> Result<Card> {
    const WHAT: &str = "describing a GPU";
    let mut name = [0u8; 256];
    // SAFETY: the driver is started, and each pointer is valid for what is written through it.
    unsafe {
        let device = output(WHAT, |out| sys::cuDeviceGet(out, number))?;
        let get = |attribute| output(WHAT, |out| sys::cuDeviceGetAttribute(out, attribute, device));
        check(WHAT, sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let mapping = get(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)?;
        Ok(Card {
            number: number as usize,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: (10 * major + minor) as u32,
            memory_bytes: output(WHAT, |out| sys::cuDeviceTotalMem_v2(out, device))?,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            has_virtual_memory: mapping != 0,
        })
    }
}

impl Gpu {
    /// Starts the context of one of the [`cards`], and makes it this thread's.
    pub fn open(card: &Card) -> Result<Self> {
        let gpu = Self::retain(card)?;
        gpu.bind().map(|()| gpu)
    }

    /// Like [`open`](Self::open), but the thread keeps the context that it has.
    pub fn retain(card: &Card) -> Result<Self> {
        const WHAT: &str = "opening the GPU";
        // SAFETY: a `Card` comes from a started driver, and the pointers are valid.
        unsafe {
            let device = output(WHAT, |out| sys::cuDeviceGet(out, card.number as i32))?;
            let handle = output(WHAT, |out| sys::cuDevicePrimaryCtxRetain(out, device))?;
            Ok(Self(Arc::new(Context { device, handle, retained: true })))
        }
    }

    /// # Safety
    /// The driver is started, and the context outlives the result.
    pub unsafe fn borrow(handle: sys::CUcontext) -> Result<Self> {
        if handle.is_null() {
            return Err(Error::invalid("the CUDA context is null"));
        }
        let _entered = Self(Arc::new(Context { device: 0, handle, retained: false })).enter()?;
        // SAFETY: the call writes the device.
        let device = unsafe { output("asking for the GPU", |out| sys::cuCtxGetDevice(out)) }?;
        Ok(Self(Arc::new(Context { device, handle, retained: false })))
    }

    /// Its card's place among the [`cards`].
    pub fn number(&self) -> usize {
        self.0.device as usize
    }

    /// Like [`bind`](Self::bind), for a thread that is not ours.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is alive.
        let status = unsafe { sys::cuCtxPushCurrent_v2(self.0.handle) };
        check("selecting the GPU", status).map(|()| Entered(PhantomData))
    }

    /// Makes this the context of the calling thread, which every other call assumes.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        check("selecting the GPU", unsafe { sys::cuCtxSetCurrent(self.0.handle) })
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: both pointers are valid.
        unsafe {
            output("asking for free GPU memory", |free| sys::cuMemGetInfo_v2(free, &mut total))
        }
    }

    /// Frees a handle from `Drop`, on whatever thread that runs. A failure there has no remedy.
    pub fn release(&self, free: impl FnOnce() -> CUresult) {
        if let Err(error) =
            self.enter().and_then(|_entered| check("freeing a GPU resource", free()))
        {
            tracing::debug!("{error}");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.retained {
            // SAFETY: this undoes the one call in `retain`.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes the push in `enter`, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

/// Turns the status of a driver call into an error that says `what` was being done.
pub fn check(what: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text: *const c_char = c"unknown error".as_ptr();
    // SAFETY: the driver writes a pointer to a static string, or null for an unknown status.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let message = format!("{what} failed: {} ({status:?})", text.to_string_lossy());
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::out_of_memory(message),
        _ => Error::device(message),
    })
}

/// The value that a driver call writes through its pointer.
///
/// # Safety
/// `call` must write a `T` whenever it succeeds.
pub unsafe fn output<T>(what: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(what, call(value.as_mut_ptr()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}
