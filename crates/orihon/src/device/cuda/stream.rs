//! The order of work on a GPU: streams, events and captured graphs.

use cudarc::driver::sys;

use super::{Address, DeviceBuffer, Gpu, check, output};
use crate::{Error, Result};

pub struct Stream {
    gpu: Gpu,
    handle: sys::CUstream,
    owned: bool,
}

/// A point in a stream that the host can wait for.
pub struct Event {
    gpu: Gpu,
    handle: sys::CUevent,
}

/// Recorded work, which replays with the same addresses and arguments.
pub struct Graph {
    gpu: Gpu,
    handle: sys::CUgraphExec,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above; the driver locks for itself.
unsafe impl Sync for Stream {}
// SAFETY: as above.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}
// SAFETY: as above.
unsafe impl Send for Graph {}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes the handle.
        let handle = unsafe { output("making a stream", |out| sys::cuStreamCreate(out, flags)) }?;
        Ok(Self { gpu: gpu.clone(), handle, owned: true })
    }

    /// # Safety
    /// The stream is of this context, and outlives the result.
    pub unsafe fn borrow(gpu: &Gpu, handle: sys::CUstream) -> Self {
        Self { gpu: gpu.clone(), handle, owned: false }
    }

    pub fn raw(&self) -> sys::CUstream {
        self.handle
    }

    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        check("computing on the GPU", unsafe { sys::cuStreamSynchronize(self.handle) })
    }

    /// Refuses `what` while a graph is being captured.
    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        // SAFETY: the stream is alive, and the call writes the status.
        match unsafe { output(what, |out| sys::cuStreamIsCapturing(self.handle, out)) }? {
            sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => {
                Err(Error::invalid(format!("{what} cannot be captured: do it before each replay")))
            }
        }
    }

    /// Copies `bytes` to the start of `buffer` in its turn, without waiting for that.
    pub fn send(&self, buffer: &DeviceBuffer, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= buffer.bytes());
        // SAFETY: they fit, and the driver stages memory that is not pinned before it returns.
        if bytes.is_empty() { Ok(()) } else { unsafe { self.upload(buffer.address(), bytes) } }
    }

    /// All that `buffer` holds, once the stream is this far.
    pub fn read<T: bytemuck::Pod>(&self, buffer: &DeviceBuffer) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); buffer.bytes() / size_of::<T>()];
        // SAFETY: the buffer is that large, and `values` outlive the wait.
        unsafe { self.download(buffer.address(), bytemuck::cast_slice_mut(&mut values)) }?;
        self.synchronise().map(|()| values)
    }

    /// Fills `buffer` with zeros in its turn.
    pub fn clear(&self, buffer: &DeviceBuffer) -> Result<()> {
        // SAFETY: the range is the buffer, whose drop waits for the stream.
        let status =
            unsafe { sys::cuMemsetD8Async(buffer.address(), 0, buffer.bytes(), self.handle) };
        check("clearing GPU memory", status)
    }

    /// A new buffer that holds `values`.
    pub fn buffer_of<T: bytemuck::Pod>(&self, values: &[T]) -> Result<DeviceBuffer> {
        let buffer = DeviceBuffer::new(&self.gpu, size_of_val(values))?;
        // SAFETY: the buffer is that large, and `values` outlive the wait.
        unsafe { self.upload(buffer.address(), bytemuck::cast_slice(values)) }?;
        self.synchronise().map(|()| buffer)
    }

    /// # Safety
    /// `to` has room for `bytes`, which stay alive and unchanged until the stream is this far.
    pub unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.handle)
        };
        check("copying to the GPU", status)
    }

    /// # Safety
    /// `from` has that many bytes, and `bytes` stay alive and unread until the stream is this far.
    pub unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.handle)
        };
        check("copying from the GPU", status)
    }

    /// # Safety
    /// Both ranges are committed until the stream is this far, and do not overlap.
    pub unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check("copying on the GPU", unsafe {
            sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle)
        })
    }

    /// Holds back all later work until `event`, which another stream has recorded.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        check("waiting for an event", unsafe {
            sys::cuStreamWaitEvent(self.handle, event.handle, 0)
        })
    }

    /// Records what `launch` puts on this stream, without running it.
    pub fn capture(&self, launch: impl FnOnce() -> Result<()>) -> Result<Graph> {
        const WHAT: &str = "capturing a CUDA graph";
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive, each call writes its handle, and the template is freed once.
        unsafe {
            check(WHAT, sys::cuStreamBeginCapture_v2(self.handle, mode))?;
            let launched = launch();
            let template = output(WHAT, |out| sys::cuStreamEndCapture(self.handle, out));
            let template = template.map_err(|error| launched.clone().err().unwrap_or(error))?;
            let handle = launched.and_then(|()| {
                output(WHAT, |out| sys::cuGraphInstantiateWithFlags(out, template, 0))
            });
            sys::cuGraphDestroy(template);
            Ok(Graph { gpu: self.gpu.clone(), handle: handle? })
        }
    }

    /// # Safety
    /// All that the graph's launches required when they were captured holds again.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        check("launching a CUDA graph", unsafe { sys::cuGraphLaunch(graph.handle, self.handle) })
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        check("recording an event", unsafe { sys::cuEventRecord(event.handle, self.handle) })
    }
}

impl Event {
    /// Waiting for it sleeps, and so leaves the core to others.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        Self::with_flags(gpu, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32)
    }

    /// It notes when the stream reaches it.
    pub fn timed(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DEFAULT as u32)
    }

    /// Waits for this event. Both are [`timed`](Self::timed) and recorded.
    pub fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        self.wait()?;
        // cudarc would call a later version of it, which drivers before CUDA 12.8 lack.
        super::libraries::bind! {
            super::libraries::driver();
            cuEventElapsedTime(out: *mut f32, start: sys::CUevent, end: sys::CUevent) -> sys::CUresult;
        }
        // SAFETY: both events are alive.
        let milliseconds = unsafe {
            output("timing the GPU", |out| cuEventElapsedTime(out, earlier.handle, self.handle))
        };
        Ok(f64::from(milliseconds?) / 1e3)
    }

    fn with_flags(gpu: &Gpu, flags: u32) -> Result<Self> {
        // SAFETY: the call writes the handle.
        let handle = unsafe { output("making an event", |out| sys::cuEventCreate(out, flags)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        check("computing on the GPU", unsafe { sys::cuEventSynchronize(self.handle) })
    }
}

impl Drop for Stream {
    /// Waits for its work, so that whatever is dropped after it is no longer in use.
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the handle is this stream's own.
            self.gpu.release(|| unsafe {
                sys::cuStreamSynchronize(self.handle);
                sys::cuStreamDestroy_v2(self.handle)
            });
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is this event's own.
        self.gpu.release(|| unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is this graph's own; the driver lets a launch in flight finish.
        self.gpu.release(|| unsafe { sys::cuGraphExecDestroy(self.handle) });
    }
}
