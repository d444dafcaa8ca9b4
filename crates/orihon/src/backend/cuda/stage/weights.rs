//! A program's matrices on the GPU: row-major, in one 16-bit format, in the order of their use.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use super::data_type;
use super::host_copy::{Discarded, HostCopy};
use super::kernel::{Kernels, Spec};
use crate::backend::shared::{Hold, Matrices};
use crate::device::cuda::{Address, Event, Gpu, PinnedBuffer, Stream};
use crate::lock::lock;
use crate::memory::Client;
use crate::ops::{Element, Op, Program, Source, Tensor};
use crate::{Error, Result};

const THREADS: usize = 256;
const PIECE_BYTES: usize = 8 << 20;
/// More readers than this only compete for the bus.
const MAX_READERS: usize = 8;

/// Where each matrix goes. Those that a product stacks lie end to end, and so form one matrix.
pub struct Placement {
    pub element: Element,
    pub offsets: Matrices,
    pub bytes: usize,
}

/// A stage's hold on its weights.
pub struct Weights {
    /// Dropped first, which waits for the copy.
    fetching: Option<(Stream, Arc<HostCopy>)>,
    /// For a fetch that was put off.
    kept_copy: Option<Arc<HostCopy>>,
    hold: Hold<Standby>,
    pub element: Element,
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

/// Some rows of a matrix, and their offset.
type Piece<'a> = (&'a Tensor, Range<usize>, usize);

#[repr(C)]
struct RandomArguments {
    pairs: Address,
    count: u64,
    seed: u64,
    deviation: f32,
}

pub fn spec(element: Element) -> Spec {
    Spec::new(&[include_str!("weights.cu")], "fill_random", THREADS)
        .format("FORMAT", data_type(element))
}

impl Placement {
    pub fn new(program: &Program) -> Self {
        let all_f16 = program.matrices().all(|matrix| matrix.element == Element::F16);
        let element = if all_f16 { Element::F16 } else { Element::Bf16 };
        let stacked_below = |tensor| {
            let below = |op: &Op| match op {
                Op::Linear(linear) => linear.weights[1..].iter().any(|w| Arc::ptr_eq(w, tensor)),
                _ => false,
            };
            program.ops.iter().any(below)
        };
        let (mut offsets, mut bytes) = (Vec::new(), 0usize);
        for tensor in program.matrices() {
            let offset = if stacked_below(tensor) { bytes } else { bytes.next_multiple_of(256) };
            offsets.push((tensor.clone(), offset));
            bytes = offset + element.bytes(tensor.rows * tensor.columns);
        }
        Self { element, offsets, bytes }
    }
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
    pub fn new(hold: Hold<Standby>, element: Element, threads: usize) -> Self {
        Self { fetching: None, kept_copy: None, hold, element, threads, awaited: None, arrived: 0 }
    }

    /// The stage that placed them may have other tensors than `program`, but in the same order.
    pub fn address(&self, program: &Program, tensor: &Arc<Tensor>) -> Address {
        let index = program.matrices().position(|matrix| Arc::ptr_eq(matrix, tensor));
        self.hold.0.start + self.hold.0.matrices[index.expect("it is the program's")].1 as u64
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
                return self.read(gpu, &stream, kernels).and(self.hold.0.check_files());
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

    fn read(&self, gpu: &Gpu, stream: &Stream, kernels: &Kernels) -> Result<()> {
        let (element, start) = (self.element, self.hold.0.start);
        let mut pieces: Vec<Piece> = Vec::new();
        for (tensor, offset) in &self.hold.0.matrices {
            let row_bytes = element.bytes(tensor.columns);
            if let (Source::Random { seed, deviation }, true) =
                (&tensor.source, tensor.element == element)
            {
                let (pairs, count) = (start + *offset as u64, tensor.rows * tensor.columns / 2);
                let arguments = RandomArguments {
                    pairs,
                    count: count as u64,
                    seed: *seed,
                    deviation: *deviation,
                };
                // SAFETY: the placement has room for the tensor there.
                unsafe {
                    kernels.get(&spec(element)).launch(
                        stream,
                        [count.div_ceil(THREADS), 1],
                        &arguments,
                    )
                }?;
                continue;
            }
            let rows = (PIECE_BYTES / row_bytes).max(1);
            let piece = |row: usize| {
                (&**tensor, row..tensor.rows.min(row + rows), offset + row * row_bytes)
            };
            pieces.extend((0..tensor.rows).step_by(rows).map(piece));
        }
        let next = AtomicUsize::new(0);
        let take = || pieces.get(next.fetch_add(1, Ordering::Relaxed));
        thread::scope(|scope| {
            let count = self.threads.min(MAX_READERS).min(pieces.len());
            let readers: Vec<_> =
                (0..count).map(|_| scope.spawn(|| upload(gpu, start, element, take))).collect();
            let panicked = |_| Error::device("a thread that uploads weights panicked");
            readers.into_iter().try_for_each(|reader| reader.join().map_err(panicked)?)
        })?;
        stream.synchronise()
    }
}

fn upload<'a>(
    gpu: &Gpu,
    start: Address,
    element: Element,
    take: impl Fn() -> Option<&'a Piece<'a>>,
) -> Result<()> {
    gpu.bind()?;
    let (mut pinned, stream) = (PinnedBuffer::new(gpu, PIECE_BYTES)?, Stream::new(gpu)?);
    let (mut stored, mut wide) = (Vec::new(), Vec::new());
    while let Some((tensor, rows, offset)) = take() {
        let count = rows.len() * tensor.columns;
        let bytes = (pinned.bytes_mut().get_mut(..element.bytes(count))).ok_or_else(|| {
            Error::checkpoint(format!("the rows of {} are too long", tensor.name))
        })?;
        if tensor.element == element {
            tensor.read_rows(rows.clone(), bytes)?;
        } else {
            stored.resize(tensor.element.bytes(count), 0);
            wide.resize(count, 0.0);
            tensor.read_rows(rows.clone(), &mut stored)?;
            tensor.element.decode(&stored, &mut wide);
            element.encode(&wide, bytes);
        }
        // SAFETY: the placement has room for the rows there, and `pinned` outlives the wait.
        unsafe { stream.upload(start + *offset as u64, bytes) }.and(stream.synchronise())?;
    }
    Ok(())
}
