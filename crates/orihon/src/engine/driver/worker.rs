//! The driver's loop: take commands, and choose whose turn it is.

use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::chores::TICK;
use super::tenant::{State, Tenant};
use super::{Command, Commons, Order, Reply};
use crate::engine::EngineMemory;
use crate::{Error, Result, threads};

/// How long a model keeps its queue of steps full while another has work.
const SLICE: Duration = Duration::from_millis(20);
/// Emptying a pipeline idles its devices for a step, so routine chores wait for this many.
const PIPELINED_STEPS: u32 = 64;
/// How often a model that lacks memory asks again, when nothing else runs.
const RETRY: Duration = Duration::from_millis(2);

pub struct Worker {
    pub commons: Commons,
    /// The limit that the host's pool began with.
    pub host_memory: usize,
    pub inbox: Sender<Command>,
    /// But for the one whose step is being made.
    pub tenants: Vec<Tenant>,
    pub reports: Vec<Reply<EngineMemory>>,
    pub started: Instant,
    pub ticked_at: Instant,
    /// The last use of any model, and what was committed, when the heap was last trimmed.
    pub trimmed: Option<(Option<Instant>, usize)>,
    slice_end: Instant,
    steps_since_chores: u32,
    /// The device time of the model that ran last. One that was idle starts from here.
    pub clock: Duration,
}

impl Worker {
    pub fn new(commons: Commons, inbox: Sender<Command>) -> Self {
        let (tenants, reports, trimmed, steps_since_chores, clock) = Default::default();
        let now = Instant::now();
        let (started, ticked_at, slice_end) = (now, now, now);
        Self {
            host_memory: commons.host_pool.statistics().limit_bytes(),
            commons,
            inbox,
            tenants,
            reports,
            started,
            ticked_at,
            trimmed,
            slice_end,
            steps_since_chores,
            clock,
        }
    }

    /// After a fault all who wait are answered before any stage is dropped, which could hang.
    pub fn run(mut self, commands: Receiver<Command>, fault: &OnceLock<Error>) {
        let served = threads::guarded("the engine's thread", || self.serve(&commands));
        let Err(error) = served else { return };
        tracing::error!("the engine stops: {error}");
        fault.get_or_init(|| error.clone());
        self.reports.clear();
        self.tenants.iter_mut().for_each(|tenant| tenant.abandon(&error));
        drop(commands);
    }

    /// An error here is beyond repair.
    fn serve(&mut self, commands: &Receiver<Command>) -> Result<()> {
        let mut pause = Duration::ZERO;
        loop {
            for command in commands.recv_timeout(pause).into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Add(tenant, reply) => _ = reply.send(self.add(*tenant)),
                    Command::Report(reply) => self.reports.push(reply),
                    Command::Stop(outcome) => return outcome,
                    Command::For(id, order) => {
                        let index = self.tenants.iter().position(|tenant| tenant.id == id);
                        self.take(index.expect("a seat has its tenant"), order)?;
                    }
                }
            }
            self.tenants.iter_mut().for_each(Tenant::drop_cancelled);
            let waits = |tenant: &Tenant| tenant.has_work() && tenant.stage.is_some();
            pause = match self.advance()? {
                true => Duration::ZERO,
                false if self.tenants.iter().any(waits) => RETRY,
                false => TICK,
            };
        }
    }

    fn take(&mut self, index: usize, order: Order) -> Result<()> {
        let tenant = &mut self.tenants[index];
        match order {
            Order::Submit(jobs) => {
                if tenant.clients.is_empty() {
                    tenant.device_time = tenant.device_time.max(self.clock);
                }
                tenant.accept(jobs);
            }
            Order::WakeIfRoom(reply) if !tenant.terms.pinned => tenant.modest_wakers.push(reply),
            Order::Wake(reply) | Order::WakeIfRoom(reply) => {
                tenant.used_at = Instant::now();
                tenant.wakers.push(reply);
            }
            Order::Sleep(reply) if tenant.terms.pinned => {
                let cause = format!("{} is pinned, so it never sleeps", tenant.terms.name);
                _ = reply.send(Err(Error::invalid(cause)));
            }
            Order::Sleep(reply) => tenant.sleepers.push(reply),
            Order::Report(reply) => _ = reply.send(Ok(tenant.report())),
            Order::Return(stage, done) => return self.take_back(index, stage, done),
            Order::Close => {
                tenant.closed = true;
                self.update_allowances();
            }
        }
        Ok(())
    }

    /// Takes the result of one step, if any model can run. Only one has steps in flight at a time,
    /// so the memory of all others can be changed.
    fn advance(&mut self) -> Result<bool> {
        if let Some(index) = self.tenants.iter().position(|t| t.scheduler.steps_in_flight() > 0) {
            let others_wait = self.tenants.iter().filter(|tenant| tenant.has_work()).count() > 1;
            self.steps_since_chores += 1;
            let keeps_full = self.tenants[index].stage().limits().pipelined
                && self.steps_since_chores < PIPELINED_STEPS
                && !self.has_orders();
            if keeps_full {
                self.answer_reports();
            }
            let has_chores = !keeps_full && self.has_chores();
            let is_over = Instant::now() >= self.slice_end && (others_wait || has_chores);
            return self.turn(index, !is_over);
        }
        self.do_chores()?;
        self.steps_since_chores = 0;
        // Those that starve come first, so that what was just freed goes to them.
        let mut order =
            Vec::from_iter((0..self.tenants.len()).filter(|&i| self.tenants[i].has_work()));
        order.sort_by_key(|&index| {
            let tenant = &self.tenants[index];
            (tenant.starved_since.is_none(), tenant.starved_since, tenant.device_time)
        });
        self.slice_end = Instant::now() + SLICE;
        for index in order {
            let state = self.tenants[index].state;
            match state {
                State::Asleep => self.try_to_wake(index)?,
                State::Awake if self.turn(index, true)? => return Ok(true),
                _ => {}
            }
            self.give_up_if_hopeless(index);
        }
        Ok(false)
    }
}
