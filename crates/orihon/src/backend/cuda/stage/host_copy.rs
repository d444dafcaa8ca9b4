//! Device memory kept in pinned host memory while its model sleeps.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::device::cuda::{Address, Event, Gpu, PinnedBuffer, Stream};
use crate::lock::lock;
use crate::memory::{Charge, Client};
use crate::{ErrorKind, Result};

/// Pinning stalls all other calls to the driver, so it is done in pieces that take little time.
const PIECE_BYTES: usize = 64 << 20;
/// A copy is mostly dropped to make room for another, which then has this long to take its pieces.
const REUSE_TIME: Duration = Duration::from_secs(2);

/// Pieces that no copy holds any more. Unpinning them is slow, so a thread of its own does it.
#[derive(Clone, Default)]
pub struct Discarded(Arc<Mutex<Vec<PinnedBuffer>>>);

pub struct HostCopy {
    pieces: Vec<Piece>,
    discarded: Discarded,
}

struct Piece {
    /// On the device.
    place: Address,
    pinned: PinnedBuffer,
    charge: Charge,
}

impl Discarded {
    fn add(&self, pieces: Vec<Piece>) {
        if pieces.is_empty() {
            return;
        }
        lock(&self.0).extend(pieces.into_iter().map(|piece| piece.pinned));
        let list = Arc::downgrade(&self.0);
        let unpin = move || {
            thread::sleep(REUSE_TIME);
            while list.upgrade().is_some_and(|list| Self(list).pop().is_some()) {}
        };
        if thread::Builder::new().name("orihon-unpin".into()).spawn(unpin).is_err() {
            lock(&self.0).clear();
        }
    }

    fn pop(&self) -> Option<PinnedBuffer> {
        lock(&self.0).pop()
    }

    /// Pieces are not charged while they are here, so as much is unpinned as is pinned anew.
    fn take_or_pin(&self, gpu: &Gpu, bytes: usize) -> Result<PinnedBuffer> {
        let mut unpinned = 0;
        while let Some(pinned) = (unpinned < bytes).then(|| self.pop()).flatten() {
            if pinned.bytes().len() == bytes {
                return Ok(pinned);
            }
            unpinned += pinned.bytes().len();
        }
        PinnedBuffer::new(gpu, bytes)
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        self.discarded.add(std::mem::take(&mut self.pieces));
    }
}

impl HostCopy {
    pub fn empty(discarded: &Discarded) -> Self {
        Self { pieces: Vec::new(), discarded: discarded.clone() }
    }

    /// Copies `ranges` of addresses and sizes, into its own pieces as far as they fit, unless the
    /// host has no room for them.
    ///
    /// # Safety
    /// The ranges are committed, and all that writes them is ahead in the stream.
    pub unsafe fn refill(
        mut self,
        (gpu, stream): (&Gpu, &Stream),
        client: &Client,
        ranges: &[(Address, usize)],
    ) -> Result<Option<Self>> {
        let cut = |&(start, bytes): &(Address, usize)| {
            (0..bytes)
                .step_by(PIECE_BYTES)
                .map(move |at| (start + at as u64, PIECE_BYTES.min(bytes - at)))
        };
        let wanted = Vec::from_iter(ranges.iter().flat_map(cut));
        let kept = self
            .pieces
            .iter()
            .zip(&wanted)
            .take_while(|(p, w)| (p.place, p.charge.bytes()) == **w)
            .count();
        self.discarded.add(self.pieces.split_off(kept));
        let mut fill = || {
            // All are charged first, so that nothing is pinned in vain.
            let charges = wanted[kept..].iter().map(|(_, bytes)| client.charge(*bytes));
            let mut charges = charges.collect::<Result<Vec<_>>>()?.into_iter();
            for (index, &(place, bytes)) in wanted.iter().enumerate() {
                if let Some(charge) = (index >= kept).then(|| charges.next()).flatten() {
                    let pinned = self.discarded.take_or_pin(gpu, bytes)?;
                    self.pieces.push(Piece { place, pinned, charge });
                }
                // SAFETY: the caller's promise, and the piece is kept past the wait below.
                unsafe { stream.download(place, self.pieces[index].pinned.bytes_mut()) }?;
            }
            Ok(())
        };
        let filled: Result<()> = fill();
        match stream.synchronise().and(filled) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            other => other.map(|()| Some(self)),
        }
    }

    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.charge.bytes()).sum()
    }

    /// Starts to copy it back. Returns an event for each piece, with the address of its end.
    ///
    /// # Safety
    /// The ranges are committed and unused, and `self` lives, until the stream is that far.
    pub unsafe fn restore(&self, gpu: &Gpu, stream: &Stream) -> Result<Vec<(Address, Event)>> {
        let start = |Piece { place, pinned, .. }: &Piece| {
            let arrived = Event::new(gpu)?;
            // SAFETY: the caller's promise.
            unsafe { stream.upload(*place, pinned.bytes()) }?;
            stream.record(&arrived).map(|()| (place + pinned.bytes().len() as u64, arrived))
        };
        self.pieces.iter().map(start).collect()
    }
}
