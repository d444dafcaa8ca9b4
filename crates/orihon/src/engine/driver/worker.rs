//! The driver's loop: take commands, choose a model, run its steps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::chores::TICK;
use super::room::Claim;
use super::tenant::{State, Tenant};
use super::{Command, Commons, Order, Reply};
use crate::backend::{Needs, Stage};
use crate::engine::MemoryUse;
use crate::ops::Counts;
use crate::schedule::{Grant, Want};
use crate::{Error, ErrorKind, Result};

/// How long a model keeps its queue of steps full while another has work.
const SLICE: Duration = Duration::from_millis(20);
/// Emptying a pipeline idles its devices for a step, so routine chores wait for this many.
const PIPELINED_STEPS: u32 = 64;
/// How often a model that lacks memory asks again, when nothing else runs.
const RETRY: Duration = Duration::from_millis(2);

/// What came of a cache's wish for more blocks.
enum Growth {
    To(Counts),
    /// Another model is making way.
    Coming,
    /// Its own other groups have blocks to spare.
    Cramped,
    /// With the bytes that a job lacks, if others could give them up.
    Refused(Option<usize>),
}

pub struct Worker {
    pub commons: Commons,
    /// The limit that the host's pool began with.
    pub host_memory: usize,
    pub inbox: Sender<Command>,
    /// But for the one whose step is being made.
    pub tenants: Vec<Tenant>,
    pub reports: Vec<Reply<MemoryUse>>,
    pub started: Instant,
    pub ticked_at: Instant,
    /// The last use of any model, and what was committed, when the heap was last trimmed.
    pub trimmed: Option<(Option<Instant>, usize)>,
    slice_end: Instant,
    steps_since_chores: u32,
    /// The device time of the model that ran last. One that was idle starts from here.
    clock: Duration,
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
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(&commands)));
        let panicked = |_| Error::device("the engine's thread panicked");
        let Err(error) = served.map_err(panicked).flatten() else { return };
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
            Order::Wake(reply) => {
                tenant.used_at = Instant::now();
                tenant.wakers.push(reply);
            }
            Order::WakeIfRoom(reply) => tenant.modest_wakers.push(reply),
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

    /// Fills a model's queue of steps if it `goes_on`, and takes the oldest result.
    fn turn(&mut self, index: usize, goes_on: bool) -> Result<bool> {
        let (mut tenant, began) = (self.tenants.remove(index), Instant::now());
        tenant.scheduler.set_time(began - self.started);
        let filled = if goes_on { self.fill_queue(&mut tenant) } else { Ok(()) };
        let runs = tenant.scheduler.steps_in_flight() > 0;
        let outcome = filled.and_then(|()| if runs { tenant.deliver_oldest() } else { Ok(()) });
        if runs {
            tenant.starved_since = None;
            self.clock = tenant.device_time;
            tenant.device_time += began.elapsed();
        } else if tenant.refused.is_some() {
            tenant.starved_since.get_or_insert(began);
        }
        self.tenants.insert(index, tenant);
        outcome.map(|()| runs)
    }

    fn fill_queue(&mut self, tenant: &mut Tenant) -> Result<()> {
        if let Some(needed) = tenant.cramped {
            if !tenant.is_at_rest() {
                return Ok(());
            }
            tenant.rebalance(needed)?;
            tenant.cramped = None;
        }
        // It lets its jobs run out while a model that holds less is short, which evens out their
        // shares without preempting anything.
        let (held, is_new) = (tenant.held_bytes(), Instant::now() < tenant.tenure_end);
        let is_drained = held == 0 && tenant.scheduler.steps_in_flight() > 0;
        let is_owed =
            |other: &Tenant| other.refused.is_some() && (is_drained || other.held_bytes() < held);
        let owes = self.tenants.iter().any(is_owed);
        let admits = tenant.sleepers.is_empty() && (is_new || !owes);
        let needy = tenant.starved_since.map_or(Claim::Needs, Claim::Starves);
        tenant.refused = None;
        let stage = tenant.stage.as_mut().expect("it is awake");
        tenant.scheduler.guess(|questions| stage.guess(questions))?;
        loop {
            let Tenant { scheduler, stage, needs, refused, cramped, grew_at, .. } = tenant;
            let (stage, mut fault) = (stage.as_mut().expect("it is awake"), Ok(()));
            let step = scheduler.next_step(admits, &mut |want: Want, capacity| {
                let growth = self.grow_cache((&mut **stage, needs), want, capacity, needy);
                match growth.map_err(|error| fault = Err(error)) {
                    Ok(Growth::To(blocks)) => {
                        *grew_at = Instant::now();
                        Grant::Blocks(blocks)
                    }
                    Ok(Growth::Coming) => Grant::Soon,
                    Ok(Growth::Cramped) => {
                        cramped.get_or_insert(want.blocks);
                        Grant::Soon
                    }
                    Ok(Growth::Refused(bytes)) => {
                        *refused = refused.or(bytes);
                        Grant::Refused
                    }
                    Err(()) => Grant::Refused,
                }
            });
            let Some(step) = fault.map(|()| step)? else { return Ok(()) };
            if let Err(error) = stage.submit(&step) {
                return start_afresh(tenant, error);
            }
        }
    }

    fn grow_cache(
        &mut self,
        (stage, needs): (&mut dyn Stage, &Needs),
        want: Want,
        capacity: Counts,
        needy: Claim,
    ) -> Result<Growth> {
        let blocks = needs.rounded(want.blocks.max(capacity));
        let total = needs.cache_bytes(blocks);
        let bytes = total.saturating_sub(stage.footprint().cache_bytes);
        let rather = want.instead_of.map(|at| Claim::Rather(self.prefix_worth(at)));
        let is_allowed = total <= stage.limits().cache_bytes;
        if is_allowed {
            let headroom = if rather.is_some() { self.headroom(total) } else { 0 };
            let (claim, is_split) =
                (rather.unwrap_or(needy), stage.footprint().further_bytes.is_some());
            if self.make_room(bytes + headroom, claim)?
                && self.granted(stage.resize_cache(blocks, &[]), is_split)?
            {
                return Ok(Growth::To(blocks));
            }
            if self.is_any_falling_asleep() || (is_split && self.make_way_for_split(claim)?) {
                return Ok(Growth::Coming);
            }
        }
        Ok(match rather {
            Some(_) => Growth::Refused(None),
            None if !capacity.within(needs.rounded(want.blocks)) => Growth::Cramped,
            None => Growth::Refused(is_allowed.then_some(bytes)),
        })
    }

    /// What has to stay free for a cache of this size to keep more prefixes. They fill whatever
    /// they are given, so unless told otherwise they get only half of a host's free memory.
    fn headroom(&self, own_bytes: usize) -> usize {
        let others = self.tenants.iter().map(|tenant| tenant.footprint().cache_bytes);
        if self.commons.shares_the_host { own_bytes + others.sum::<usize>() } else { 0 }
    }
}

/// After a step that found no memory, the prefix cache names blocks that were never written.
fn start_afresh(tenant: &mut Tenant, error: Error) -> Result<()> {
    if error.kind() != ErrorKind::OutOfMemory {
        return Err(error);
    }
    tracing::warn!("running requests fail: {error}");
    while tenant.scheduler.steps_in_flight() > 1 {
        tenant.deliver_oldest()?;
    }
    tenant.fail_all(&error);
    tenant.scheduler.complete(Vec::new(), |_, _| {});
    tenant.scheduler.forget_down_to(Counts::NONE);
    Ok(())
}
