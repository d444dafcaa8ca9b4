//! A program's matrices on the GPU, and their way there from the files or from the host's copy.

use std::sync::{Arc, Mutex};

use super::host_copy::{Discarded, HostCopy};
use super::kernel::Kernels;
use super::placement::Placement;
use super::reading;
use crate::Result;
use crate::backend::shared::Hold;
use crate::device::cuda::{Address, Event, Gpu, Stream};
use crate::lock::lock;
use crate::memory::Client;

/// A stage's hold on its weights.
pub struct Weights {
    /// Dropped first, which waits for the copy.
    fetching: Option<(Stream, Arc<HostCopy>)>,
    /// For a fetch that was put off.
    kept_copy: Option<Arc<HostCopy>>,
    hold: Hold<Standby>,
    placement: Arc<Placement>,
    threads: usize,
    /// The pieces that the stage's stream has yet to wait for, the last one first. `None` until
    /// they are fetched.
    awaited: Option<Vec<Arc<(Address, Event)>>>,
    /// The stream has waited for all before this.
    arrived: Address,
}

/// What the stages that share weights keep beside them.
#[derive(Default)]
pub struct Standby {
    /// It stays after waking, so that the next sleep need not make it again.
    copy: Mutex<Option<Arc<HostCopy>>>,
    /// The end of each piece that was last restored from the copy, and its event.
    arrivals: Mutex<Vec<Arc<(Address, Event)>>>,
}

impl Standby {
    pub fn copy(&self) -> Option<Arc<HostCopy>> {
        lock(&self.copy).clone()
    }

    pub fn drop_copy(&self) {
        *lock(&self.copy) = None;
    }
}

impl Weights {
    pub fn new(hold: Hold<Standby>, placement: Arc<Placement>, threads: usize) -> Self {
        let (fetching, kept_copy, awaited) = Default::default();
        Self { fetching, kept_copy, hold, placement, threads, awaited, arrived: 0 }
    }

    pub fn start(&self) -> Address {
        self.hold.0.start
    }

    /// Keeps the host's copy until they are fetched. False if there is none.
    pub fn keep_copy(&mut self) -> bool {
        self.kept_copy = self.hold.0.extra.copy();
        self.kept_copy.is_some()
    }

    /// Starts to bring them back from the host's copy, or else reads their files. It does neither
    /// if another stage has.
    pub fn fetch(&mut self, gpu: &Gpu, kernels: &Kernels) -> Result<()> {
        if self.awaited.is_some() {
            return Ok(());
        }
        let (standby, mut fetching) = (&self.hold.0.extra, None);
        let copy = self.kept_copy.take().or_else(|| standby.copy());
        self.hold.fill(|| {
            let stream = Stream::new(gpu)?;
            let Some(copy) = copy else {
                lock(&standby.arrivals).clear();
                let to = (&*self.placement, self.start());
                // SAFETY: the hold keeps the memory, and nothing else touches it until it is filled.
                let read = unsafe { reading::read((gpu, &stream), kernels, to, self.threads) };
                return self.hold.0.check_files().and(read);
            };
            let (stream, copy) = fetching.insert((stream, copy));
            // SAFETY: the hold and the copy are kept until the stream is dropped, which waits.
            let arrivals = unsafe { copy.restore(gpu, stream) }?;
            *lock(&standby.arrivals) = arrivals.into_iter().map(Arc::new).collect();
            Ok(())
        })?;
        self.awaited = Some(lock(&standby.arrivals).iter().rev().cloned().collect());
        self.fetching = fetching;
        Ok(())
    }

    /// Makes `stream` wait for all that lies before `end`. They have been fetched.
    pub fn wait_for(&mut self, stream: &Stream, end: Address) -> Result<()> {
        let mut last = None;
        while let Some(piece) =
            self.awaited.as_mut().and_then(|left| left.pop_if(|_| self.arrived < end))
        {
            (self.arrived, last) = (piece.0, Some(piece));
        }
        last.map_or(Ok(()), |piece| stream.wait_for(&piece.1))
    }

    pub fn wait_for_all(&mut self, stream: &Stream) -> Result<()> {
        self.wait_for(stream, Address::MAX)
    }

    /// Lets go of the host's copy. The stage's stream has got past its wait for all of it.
    pub fn settle(&mut self) {
        self.fetching = None;
    }

    /// Does nothing if there is a copy already, or no room for one.
    pub fn copy_to_host(
        &mut self,
        (gpu, stream): (&Gpu, &Stream),
        client: &Client,
        discarded: &Discarded,
    ) -> Result<()> {
        let weights = &self.hold.0;
        if self.awaited.as_ref().is_some_and(Vec::is_empty) && weights.extra.copy().is_none() {
            // SAFETY: the hold keeps them committed, and the stream has waited for them.
            let copy = unsafe {
                HostCopy::empty(discarded).refill(
                    (gpu, stream),
                    client,
                    &[(weights.start, weights.bytes)],
                )
            }?;
            *lock(&weights.extra.copy) = copy.map(Arc::new);
        }
        Ok(())
    }
}
