//! One limit on one device.

#[cfg(feature = "cuda")]
use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use super::ledger::Ledger;
use super::{Client, Statistics};
#[cfg(feature = "cuda")]
use crate::device::cuda::{self, Card, Gpu, GpuSpace};
use crate::device::{AddressSpace, Tally, host};
use crate::lock::lock;
use crate::{Device, Error, Result};

/// A limit on the memory of one device, shared by any number of [`Client`]s. Clones share it.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    device: Device,
    space: Box<dyn AddressSpace>,
    /// Never locked during a call to the device.
    ledger: Arc<Mutex<Ledger>>,
}

impl Pool {
    /// Whether the device is present and can map pages. Asking starts no CUDA context.
    pub fn supports(device: Device) -> bool {
        match device {
            Device::Auto | Device::Cpu => true,
            #[cfg(feature = "cuda")]
            Device::Cuda(number) => paging_card(Some(number)).is_ok(),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => false,
            Device::Wgpu(_) => false,
        }
    }

    /// A pool that commits at most `limit` bytes. On CUDA it uses the card's primary context.
    /// [`Device::Auto`] is the first GPU that can map pages, or else the host.
    pub fn new(device: Device, limit: usize) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(number) => Self::on_gpu(Gpu::retain(&paging_card(Some(number))?)?, limit),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => Err(Error::device("this build of orihon lacks the `cuda` feature")),
            #[cfg(feature = "cuda")]
            Device::Auto => {
                Self::new(paging_card(None).map_or(Device::Cpu, |c| Device::Cuda(c.number)), limit)
            }
            Device::Wgpu(_) => {
                Err(Error::device("wgpu cannot map pages: its memory is whole buffers"))
            }
            _ => Ok(Self::over(Device::Cpu, Box::new(host::HostSpace), limit)),
        }
    }

    /// As `new`. Where pages cannot be mapped, it only keeps their accounts.
    pub(crate) fn for_stages(device: Device, limit: usize) -> Result<Self> {
        match device {
            Device::Wgpu(_) => Ok(Self::over(device, Box::new(Tally), limit)),
            _ => Self::new(device, limit),
        }
    }

    /// Host memory under this pool's limit, and in its statistics.
    #[cfg(feature = "engine")]
    pub(crate) fn on_the_host(&self) -> Self {
        let (space, ledger) = (Box::new(host::HostSpace), self.0.ledger.clone());
        Self(Arc::new(Shared { device: Device::Cpu, space, ledger }))
    }

    /// A pool in your own `CUcontext`.
    ///
    /// # Safety
    /// The context stays valid while this pool, or a client or region made from it, is alive.
    #[cfg(feature = "cuda")]
    pub unsafe fn in_cuda_context(context: *mut c_void, limit: usize) -> Result<Self> {
        cuda::cards()?;
        // SAFETY: the driver has started, and the rest is the caller's promise.
        let gpu = unsafe { Gpu::borrow(context.cast()) }?;
        paging_card(Some(gpu.number()))?;
        Self::on_gpu(gpu, limit)
    }

    /// Where its memory is: never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Every page size is a multiple of this: 64 KiB on the host, and usually 2 MiB on CUDA.
    pub fn smallest_page_bytes(&self) -> usize {
        self.0.space.smallest_page_bytes()
    }

    /// Changes the limit. Nothing is taken away: below what is committed, nothing more is granted,
    /// even within a floor, until enough has been released.
    pub fn set_limit(&self, bytes: usize) {
        self.ledger().limit = bytes;
    }

    /// A client that can always commit `floor` bytes, and never more than `cap`. The floor is held
    /// back for it even while unused. For neither, pass `0` and `usize::MAX`.
    pub fn client(&self, floor: usize, cap: usize) -> Result<Client> {
        Client::open(self, floor, cap)
    }

    /// The accounts of all its clients together.
    pub fn statistics(&self) -> Statistics {
        self.ledger().of_pool()
    }

    #[cfg(feature = "cuda")]
    fn on_gpu(gpu: Gpu, limit: usize) -> Result<Self> {
        Ok(Self::over(Device::Cuda(gpu.number()), Box::new(GpuSpace::new(gpu)?), limit))
    }

    pub(super) fn over(device: Device, space: Box<dyn AddressSpace>, limit: usize) -> Self {
        Self(Arc::new(Shared { device, space, ledger: Mutex::new(Ledger::new(limit)).into() }))
    }

    pub(super) fn space(&self) -> &dyn AddressSpace {
        &*self.0.space
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.0.ledger)
    }
}

/// The card with this number, or else the first, if it can map pages.
#[cfg(feature = "cuda")]
fn paging_card(number: Option<usize>) -> Result<Card> {
    let (_, cards) = cuda::cards()?;
    let first = || cards.iter().position(|card| card.has_virtual_memory);
    let number = number.or_else(first).unwrap_or(0);
    match cards.get(number) {
        Some(card) if card.has_virtual_memory => Ok(card.clone()),
        Some(card) => Err(Error::device(format!("{} cannot map virtual memory", card.name))),
        None => {
            Err(Error::device(format!("there is no GPU {number}: the driver sees {}", cards.len())))
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.device()).field(&self.statistics()).finish()
    }
}
