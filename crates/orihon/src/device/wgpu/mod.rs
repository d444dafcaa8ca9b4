//! A GPU through wgpu, whose errors, panics and lost devices all become `Error`s here.

mod adapters;
mod budget;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

#[cfg(test)]
pub use adapters::Matrices;
pub use adapters::{Abilities, Adapter, NO_MATRICES, adapters, may_have_hardware};
use wgpu::{Buffer, BufferUsages, CommandEncoder, ErrorFilter, MapMode, SubmissionIndex};

use crate::bytes::Bytes;
use crate::{Error, ErrorKind, Result};

/// Drivers reset a GPU that hangs long before this.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long an error waits to be explained by the loss of the device.
const ANNOUNCING: Duration = Duration::from_secs(1);
/// A binding is never empty, and holds whole vectors.
const LEAST_BYTES: usize = 16;

#[derive(Clone)]
pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub abilities: Abilities,
    /// Why the device was lost. Another program's device does not tell us.
    loss: Option<Arc<OnceLock<String>>>,
}

impl Gpu {
    /// Another program's device. Its handlers stay as they are.
    pub fn borrow(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let abilities = Abilities::of(&device.limits(), device.features()).map_err(|lack| {
            Error::device(format!("the device {lack}: request it with its adapter's limits"))
        })?;
        Ok(Self { device: device.clone(), queue: queue.clone(), abilities, loss: None })
    }

    /// All calls to wgpu go through this.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_loss()?;
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        // wgpu panics when it polls a device that is lost.
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let popped = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        let first = popped.fold(None, Option::or);
        let has_failed = match &outcome {
            Ok(result) => result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Device),
            Err(_) => true,
        };
        if first.is_some() || has_failed {
            // A loss is announced only in a poll, and until then shows as other errors.
            _ = catch_unwind(AssertUnwindSafe(|| self.device.poll(waiting_for(None))));
            // Another thread's poll may be the one, and it frees all buffers before it calls back.
            let may_be_loss = !matches!(first, Some(wgpu::Error::OutOfMemory { .. }));
            let (began, loss) = (Instant::now(), self.loss.as_ref().filter(|_| may_be_loss));
            while loss.is_some_and(|loss| loss.get().is_none()) && began.elapsed() < ANNOUNCING {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.check_loss()?;
        match first {
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(Error::out_of_memory("the GPU has no memory left"))
            }
            Some(error) => Err(failure(error)),
            None => outcome.unwrap_or_else(|panic| {
                Err(failure(panic.downcast_ref::<String>().map_or("a call panicked", |own| own)))
            }),
        }
    }

    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        let size = bytes.max(1).next_multiple_of(LEAST_BYTES) as u64;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.guard(|| Ok(self.device.create_buffer(&descriptor)))
    }

    /// One that shaders can bind whole. It starts as zeros.
    pub fn storage(&self, bytes: usize) -> Result<Buffer> {
        self.check_binding("a buffer", bytes)?;
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    pub fn filled(&self, words: &[u32]) -> Result<Buffer> {
        self.storage(size_of_val(words)).and_then(|own| self.write(&own, words).map(|()| own))
    }

    pub fn readback(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    pub fn check_binding(&self, name: &str, bytes: usize) -> Result<()> {
        let (size, most) = (Bytes(bytes), Bytes(self.abilities.binding_bytes));
        crate::error::require!(
            size.0 <= most.0,
            "{name} spans {size}, and this GPU's shaders reach at most {most} of one buffer"
        );
        Ok(())
    }

    /// It takes effect after all that was submitted, and before all that will be.
    pub fn write(&self, buffer: &Buffer, words: &[u32]) -> Result<()> {
        self.guard(|| {
            self.queue.write_buffer(buffer, 0, bytemuck::cast_slice(words));
            Ok(())
        })
    }

    pub fn submit(
        &self,
        record: impl FnOnce(&mut CommandEncoder) -> Result<()>,
    ) -> Result<SubmissionIndex> {
        self.guard(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            record(&mut encoder)?;
            Ok(self.queue.submit([encoder.finish()]))
        })
    }

    /// Waits for all work, which also frees the buffers that were dropped.
    pub fn finish(&self) -> Result<()> {
        self.wait(self.submit(|_| Ok(()))?)
    }

    /// Lends the first `bytes` of a buffer for reading back, which `after` wrote last.
    pub fn read<T>(
        &self,
        (buffer, bytes): (&Buffer, usize),
        after: SubmissionIndex,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let range = 0..bytes.max(1).next_multiple_of(LEAST_BYTES) as u64;
        self.map(buffer, MapMode::Read, range.end, after)?;
        self.guard(|| {
            let seen = look(&buffer.get_mapped_range(range).map_err(failure)?[..bytes]);
            buffer.unmap();
            Ok(seen)
        })
    }

    /// A copy of the first `bytes` of a storage buffer, once all work is done.
    pub fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Vec<u8>> {
        let (copy, size) = (self.readback(bytes)?, bytes.next_multiple_of(4) as u64);
        let copied = self.submit(|encoder| {
            encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, size);
            Ok(())
        })?;
        self.read((&copy, bytes), copied, <[u8]>::to_vec)
    }

    /// `after` is the buffer's last use.
    pub fn map(
        &self,
        buffer: &Buffer,
        mode: MapMode,
        bytes: u64,
        after: SubmissionIndex,
    ) -> Result<()> {
        let (sender, mapped) = mpsc::channel();
        self.guard(|| {
            buffer.map_async(mode, ..bytes, move |outcome| _ = sender.send(outcome));
            Ok(())
        })?;
        self.wait(after)?;
        // Another thread's poll may be the one that calls back.
        let outcome = mapped.recv_timeout(PATIENCE).map_err(failure);
        // The guard tells whether a lost device is the cause.
        outcome.and_then(|own| own.map_err(failure)).or_else(|error| self.guard(|| Err(error)))
    }

    fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        self.guard(|| self.device.poll(waiting_for(Some(submission))).map(drop).map_err(failure))
    }

    fn check_loss(&self) -> Result<()> {
        let loss = self.loss.as_ref().and_then(|loss| loss.get());
        loss.map_or(Ok(()), |why| Err(failure(format!("its device is lost ({why})"))))
    }
}

fn waiting_for(submission_index: Option<SubmissionIndex>) -> wgpu::PollType {
    wgpu::PollType::Wait { submission_index, timeout: Some(PATIENCE) }
}

pub fn failure(cause: impl std::fmt::Display) -> Error {
    Error::device(format!("the GPU failed: {cause}"))
}
