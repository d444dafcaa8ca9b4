//! The thread that runs a worker's layers, one frame after another.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::sessions::{Key, Sessions};
use super::wire::{Frame, Offer, Reply, Request};
use crate::backend::Part;
use crate::error::require;
use crate::ops::{Counts, Draw, Entry, Input, Keeping, Output, Program, Selection, Step};
use crate::{Error, ErrorKind, Result, threads};

pub enum Order {
    Frame(Key, Frame, oneshot::Sender<Reply>),
    Close(Key),
    Report(Sender<usize>),
    FailNextStep,
    Stop,
}

/// The way to a host.
#[derive(Clone)]
pub struct Orders {
    sender: Sender<Order>,
    /// Read without an order, which would wait for the steps before it.
    free_tokens: Arc<AtomicUsize>,
}

pub fn orders() -> (Orders, Receiver<Order>) {
    let (sender, inbox) = mpsc::channel();
    (Orders { sender, free_tokens: Arc::default() }, inbox)
}

impl Orders {
    /// A host that has stopped drops the order, and so its way to reply.
    pub fn send(&self, order: Order) {
        _ = self.sender.send(order);
    }

    pub fn free_tokens(&self) -> usize {
        self.free_tokens.load(Ordering::Relaxed)
    }
}

pub struct Host {
    sessions: Sessions,
    vocabulary: usize,
    fails_next_step: bool,
}

/// A host on its thread, until this is dropped.
pub struct Running {
    orders: Orders,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Host {
    /// Loads the `layers` of `program` that `part` is made of, and times them.
    pub fn wake(mut part: Part, program: &Program, layers: &Range<usize>) -> Result<(Self, Offer)> {
        let least = part.stage.needs().evenly(1);
        part.stage.claim(least).and_then(|()| part.stage.wake(false))?;
        let step = trial(&part, program, layers);
        let mut time = || {
            let began = Instant::now();
            part.stage.submit(&step).and_then(|()| part.stage.wait()).map(|_| began.elapsed())
        };
        let step_time =
            (0..4).try_fold(Duration::MAX, |least, _| time().map(|time| time.min(least)))?;
        part.stage.resize_cache(Counts::NONE, &[])?;
        let limits = part.stage.limits();
        let sessions = Sessions::new(part, program.groups.len());
        let free_tokens = sessions.free_tokens();
        let offer = Offer {
            step_rows: limits.step_rows,
            step_entries: limits.step_entries,
            context: limits.context,
            cache_tokens: free_tokens,
            free_tokens,
            step_time,
        };
        let vocabulary = program.head().map_or(0, |head| head.vocabulary);
        Ok((Self { sessions, vocabulary, fails_next_step: false }, offer))
    }

    pub fn start(mut self, orders: Orders, inbox: Receiver<Order>) -> Result<Running> {
        let free_tokens = orders.free_tokens.clone();
        let run =
            move || threads::guarded("the worker's thread", || self.serve(inbox, &free_tokens));
        let thread = threads::spawn("orihon-layers", run)?;
        Ok(Running { orders, thread: Some(thread) })
    }

    /// An error here is beyond repair.
    fn serve(&mut self, inbox: Receiver<Order>, free_tokens: &AtomicUsize) -> Result<()> {
        loop {
            free_tokens.store(self.sessions.free_tokens(), Ordering::Relaxed);
            match inbox.recv().unwrap_or(Order::Stop) {
                // Its front has left, and the order to close follows.
                Order::Frame(_, _, reply) if reply.is_closed() => {}
                Order::Frame(key, frame, reply) => match self.answer(key, frame) {
                    Ok(answer) => _ = reply.send(answer),
                    Err(error) if error.kind() == ErrorKind::Device => return Err(error),
                    Err(error) => {
                        tracing::warn!("a session ends: {error}");
                        _ = reply.send(Reply::Failed(error.to_string()));
                        self.sessions.close(key)?;
                    }
                },
                Order::Close(key) => self.sessions.close(key)?,
                Order::Report(reply) => {
                    _ = reply.send(self.sessions.part.stage.footprint().cache_bytes)
                }
                Order::FailNextStep => self.fails_next_step = true,
                Order::Stop => return Ok(()),
            }
        }
    }

    fn answer(&mut self, key: Key, frame: Frame) -> Result<Reply> {
        if !self.sessions.admit(key, &frame) {
            return Ok(Reply::Missing);
        }
        match frame.request {
            Request::Resize { blocks, moves } => {
                Ok(if self.sessions.resize(key, &blocks, &moves)? {
                    Reply::Resized
                } else {
                    Reply::Full
                })
            }
            Request::Step(step) => {
                require!(!std::mem::take(&mut self.fails_next_step), "a simulated failure");
                require!(
                    step.entries.iter().all(|entry| self.is_sound(entry)),
                    "a step is invalid"
                );
                let (step, stage) =
                    (self.sessions.translate(key, step)?, &mut self.sessions.part.stage);
                stage.submit(&step).and_then(|()| stage.wait()).map(Reply::Done)
            }
        }
    }

    /// A stage checks every index, but takes the rest from a scheduler on trust.
    fn is_sound(&self, entry: &Entry) -> bool {
        let is_drawable = |draw: &Draw| {
            let mut tokens = 0..self.vocabulary as u32;
            draw.sampling.is_valid()
                && draw.adjustments.iter().all(|adjustment| adjustment.bias.abs() <= 100.0)
                && draw.mask.as_ref().is_none_or(|mask| tokens.any(|token| mask.read().has(token)))
        };
        let mut selections = entry.picks().iter().map(|pick| &pick.selection);
        u32::try_from(entry.position).is_ok()
            && !matches!(entry.input, Input::Sampled { .. })
            && selections
                .all(|selection| !matches!(selection, Selection::Draw(draw) if !is_drawable(draw)))
    }
}

/// One token, in the first blocks.
fn trial(part: &Part, program: &Program, layers: &Range<usize>) -> Step {
    let input = match layers.start {
        0 => Input::Tokens(vec![0]),
        _ => Input::Hidden(vec![vec![1.0; program.hidden_size]]),
    };
    let output = match (layers.end == program.layers.len(), program.head()) {
        (false, _) => Output::Hidden,
        (true, None) => Output::Pooled,
        (true, Some(_)) => {
            Output::Picks(vec![crate::ops::Pick { selection: Selection::Given(0), logprobs: None }])
        }
    };
    let table = |&keeping: &Keeping| vec![0; if keeping == Keeping::State { 2 } else { 1 }];
    Step {
        entries: vec![Entry::new(
            0,
            input,
            part.stage.needs().keepings.iter().map(table).collect(),
            output,
        )],
    }
}

impl Running {
    pub fn cache_bytes(&self) -> usize {
        let (reply, answer) = mpsc::channel();
        self.orders.send(Order::Report(reply));
        answer.recv().unwrap_or(0)
    }

    pub fn fail_next_step(&self) {
        self.orders.send(Order::FailNextStep);
    }

    pub fn wait(&mut self) -> Error {
        let fault = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        fault.unwrap_or_else(|| Error::device("the worker has stopped"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.orders.send(Order::Stop);
        self.wait();
    }
}
