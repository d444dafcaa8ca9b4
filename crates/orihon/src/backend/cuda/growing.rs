//! Device memory that grows on demand, and loses its contents then.

use super::upload::Upload;
use crate::Result;
use crate::device::cuda::{DeviceBuffer, Gpu, Stream};

#[derive(Default)]
pub struct Growing(pub Option<DeviceBuffer>);

impl Growing {
    /// Returns whether the memory stayed where it was. New memory has half as much again.
    pub fn fit(&mut self, gpu: &Gpu, bytes: usize) -> Result<bool> {
        let fits = bytes <= self.bytes();
        if !fits {
            self.0 = None;
            self.0 = Some(DeviceBuffer::new(gpu, (bytes + bytes / 2).max(64 << 10))?);
        }
        Ok(fits)
    }

    /// Returns as [`fit`](Self::fit) does.
    pub fn send(&mut self, gpu: &Gpu, stream: &Stream, upload: &Upload) -> Result<bool> {
        let (stayed, mut bytes) = (self.fit(gpu, upload.bytes())?, vec![0; upload.bytes()]);
        upload.write(&mut bytes);
        self.0.iter().try_for_each(|buffer| stream.send(buffer, &bytes)).map(|()| stayed)
    }

    pub fn address(&self) -> u64 {
        self.0.as_ref().map_or(0, DeviceBuffer::address)
    }

    pub fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, DeviceBuffer::bytes)
    }
}
