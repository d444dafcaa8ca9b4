//! The thread that runs all models of one device. It touches no text.
//!
//! It alone decides who computes and who gets memory, so no model ever waits on another's lock.
//! Only waking and falling asleep, which copy weights, are left to other threads.

mod ceiling;
mod chores;
mod further;
mod refusal;
mod room;
mod sleep;
mod tenant;
#[cfg(test)]
mod tests;
mod turn;
mod worker;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

pub use ceiling::Ceiling;
pub use refusal::Allowance;
use tenant::Tenant;
pub use tenant::Terms;
use worker::Worker;

use super::{EngineMemory, ModelMemory};
use crate::backend::Stage;
use crate::memory::Pool;
use crate::schedule::{Job, Update};
use crate::{Error, Result, threads};

/// A job's updates, each with the time at which it was ready. The queue has no bound, so that a
/// slow reader stalls nobody; `max_tokens` bounds what it can hold. Closing it cancels the job.
pub type Updates = UnboundedReceiver<Result<(Update, Instant)>>;
type Client = UnboundedSender<Result<(Update, Instant)>>;
type Reply<T> = Sender<Result<T>>;
type TenantId = u64;

/// What the models of a device share.
pub struct Commons {
    pub pool: Pool,
    /// For the copies that sleeping models keep on the host.
    pub host_pool: Pool,
    pub ceiling: Arc<Ceiling>,
    /// Of the devices after the first.
    pub further: Vec<(Pool, Arc<Ceiling>)>,
    /// Whether the pool is of host memory that nobody has set aside for it.
    pub shares_the_host: bool,
    /// What recomputing a byte of cache costs, where reading a byte of weights costs one.
    pub prefix_cost: f64,
    pub cache_idle: Duration,
    pub sleep_idle: Duration,
    /// How long a model without memory waits for others to finish before they are preempted.
    pub patience: Duration,
}

enum Command {
    Add(Box<Tenant>, Reply<()>),
    For(TenantId, Order),
    Report(Reply<EngineMemory>),
    Stop(Result<()>),
}

enum Order {
    /// Jobs that arrive together, and so can share their prompt from the first step on.
    Submit(Vec<(Job, Client)>),
    Wake(Reply<bool>),
    WakeIfRoom(Reply<bool>),
    Sleep(Reply<()>),
    Report(Reply<ModelMemory>),
    /// From the thread that woke the stage or put it to sleep.
    Return(Box<dyn Stage>, Result<()>),
    Close,
}

pub struct Driver {
    inbox: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    tenants_added: AtomicU64,
    fault: Arc<OnceLock<Error>>,
}

/// One model's place with a driver. Dropping it frees the model's memory.
pub struct Seat {
    driver: Arc<Driver>,
    id: TenantId,
    allowance: Allowance,
}

impl Driver {
    pub fn start(commons: Commons) -> Result<Arc<Self>> {
        let (inbox, commands) = mpsc::channel();
        let worker = Worker::new(commons, inbox.clone());
        let fault = Arc::new(OnceLock::new());
        let record = Arc::clone(&fault);
        let thread = threads::spawn("orihon-engine", move || worker.run(commands, &record))?;
        Ok(Arc::new(Self { inbox, thread: Some(thread), tenants_added: AtomicU64::new(0), fault }))
    }

    /// The stage is asleep. It is refused if it can never wake.
    pub fn seat(self: &Arc<Self>, stage: Box<dyn Stage>, terms: Terms) -> Result<Seat> {
        let id = self.tenants_added.fetch_add(1, Ordering::Relaxed);
        let tenant = Box::new(Tenant::new(id, stage, terms));
        let allowance = tenant.allowance.clone();
        self.ask(|reply| Command::Add(tenant, reply))?;
        Ok(Seat { driver: self.clone(), id, allowance })
    }

    pub fn memory(&self) -> Result<EngineMemory> {
        self.ask(Command::Report)
    }

    pub fn fault(&self) -> Option<Error> {
        self.fault.get().cloned()
    }

    pub fn fail(&self, error: Error) {
        _ = self.send(Command::Stop(Err(error)));
    }

    fn send(&self, command: Command) -> Result<()> {
        self.inbox.send(command).map_err(|_| stopped())
    }

    fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.send(command(reply))?;
        answer.recv().map_err(|_| stopped())?
    }
}

impl Drop for Driver {
    /// Waits for the thread, so that all memory is free afterwards. A faulty device may never
    /// let it end.
    fn drop(&mut self) {
        _ = self.send(Command::Stop(Ok(())));
        if self.fault().is_none() {
            _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Seat {
    pub fn submit(&self, jobs: impl Iterator<Item = Job>) -> Result<Vec<Updates>> {
        let connect = |job| {
            let (client, updates) = unbounded();
            ((job, client), updates)
        };
        let (jobs, updates) = jobs.map(connect).unzip();
        self.driver.send(Command::For(self.id, Order::Submit(jobs))).map(|()| updates)
    }

    pub fn wake(&self) -> Result<()> {
        self.ask(Order::Wake).map(drop)
    }

    pub fn wake_if_room(&self) -> Result<bool> {
        self.ask(Order::WakeIfRoom)
    }

    pub fn sleep(&self) -> Result<()> {
        self.ask(Order::Sleep)
    }

    pub fn memory(&self) -> Result<ModelMemory> {
        self.ask(Order::Report)
    }

    pub fn allowance(&self) -> Allowance {
        self.allowance.clone()
    }

    pub fn fault(&self) -> Option<Error> {
        self.driver.fault()
    }

    fn ask<T>(&self, order: fn(Reply<T>) -> Order) -> Result<T> {
        self.driver.ask(|reply| Command::For(self.id, order(reply)))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        _ = self.driver.send(Command::For(self.id, Order::Close));
    }
}

pub fn stopped() -> Error {
    Error::device("the engine has stopped after a fault of its device")
}
