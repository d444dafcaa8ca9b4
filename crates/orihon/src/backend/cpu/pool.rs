//! Threads that share out one list of tasks at a time.
//!
//! A job ends when its tasks are done, not when every thread has shown up, so a thread that the
//! system has set aside delays nobody unless it holds a task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::simd::{Portable, Simd};
use crate::lock::lock;
use crate::{Error, Result};

/// Long enough to bridge the gap between two steps, short enough that an idle server is idle.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// The most that a waiting thread fetches: a part of its second-level cache.
const LOOKAHEAD_BYTES: usize = 128 << 10;

// The parts of `Shared::state`: how many helpers are inside the job, whether more may enter, and
// the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

/// Takes the number of a task, and that of the thread that runs it.
type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// The caller's.
    lookahead: Lookahead,
}

struct Shared {
    state: CacheLine<AtomicU64>,
    /// Points to a `Work` while a job is open or anybody is inside it.
    work: AtomicPtr<()>,
    /// Each thread starts on a run of neighbouring tasks, which reads memory in order.
    runs: Vec<CacheLine<Run>>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

#[derive(Default)]
struct Run {
    next: AtomicUsize,
    end: AtomicUsize,
    /// The address at which its thread will start to read in a later job.
    upcoming: AtomicUsize,
}

/// How far a thread has fetched from an upcoming address. Nothing is read, so it may be stale.
#[derive(Default)]
struct Lookahead {
    start: usize,
    fetched: usize,
}

#[derive(Default)]
#[repr(align(128))]
struct CacheLine<T>(T);

impl Pool {
    /// The caller of [`run`](Self::run) is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: CacheLine::default(),
            work: AtomicPtr::default(),
            runs: (0..threads).map(|_| CacheLine::default()).collect(),
            parked: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self { shared, helpers: Vec::new(), lookahead: Lookahead::default() };
        for number in 1..threads {
            let shared = pool.shared.clone();
            let helper = thread::Builder::new()
                .name(format!("orihon-cpu-{number}"))
                .spawn(move || shared.help(number))
                .map_err(|e| Error::device(format!("cannot start {threads} threads: {e}")))?;
            pool.helpers.push(helper);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Tells where each task of a later job starts to read. Memory would idle while threads wait for
    /// each other, so from the next job on they fetch from there.
    pub fn expect(&mut self, tasks: usize, start_of: impl Fn(usize) -> *const u8) {
        for (thread, CacheLine(run)) in self.shared.runs.iter().enumerate() {
            let first = (tasks * thread).div_ceil(self.threads());
            run.upcoming.store(if first < tasks { start_of(first).addr() } else { 0 }, Relaxed);
        }
    }

    /// Calls `work(task, thread)` once for each task below `tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let (shared, threads, work): (_, _, Work) = (&*self.shared, self.threads(), &work);
        for (thread, CacheLine(run)) in shared.runs.iter().enumerate() {
            run.next.store((tasks * thread).div_ceil(threads), Relaxed);
            run.end.store((tasks * (thread + 1)).div_ceil(threads), Relaxed);
        }
        shared.work.store((&raw const work).cast_mut().cast(), Relaxed);
        shared.state.0.fetch_add(NEXT_JOB + OPEN, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
        shared.take_tasks(work, 0);
        shared.state.0.fetch_sub(OPEN, Relaxed);
        self.lookahead.follow(&shared.runs[0].0);
        while !spin_until(|| shared.state.0.load(Acquire) & INSIDE == 0, &mut self.lookahead) {}
        assert!(!shared.panicked.load(Relaxed), "a task of the CPU backend panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.state.0.fetch_add(NEXT_JOB, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            _ = helper.join();
        }
    }
}

impl Shared {
    fn help(&self, thread: usize) {
        let (mut last_job, mut lookahead) = (0, Lookahead::default());
        while !self.closing.load(SeqCst) {
            let is_new = || self.state.0.load(SeqCst) / NEXT_JOB != last_job;
            if !spin_until(is_new, &mut lookahead) {
                self.parked.fetch_add(1, SeqCst);
                while !is_new() {
                    thread::park();
                }
                self.parked.fetch_sub(1, SeqCst);
            }
            let state = self.state.0.fetch_add(1, Acquire);
            last_job = state / NEXT_JOB;
            if state & OPEN != 0 {
                // SAFETY: `run` stored the pointer before it opened the job, and does not return
                // while this thread is counted as inside.
                self.take_tasks(unsafe { *self.work.load(Relaxed).cast::<Work>() }, thread);
                lookahead.follow(&self.runs[thread].0);
            }
            self.state.0.fetch_sub(1, Release);
        }
    }

    /// Works through this thread's run, and then helps with the others.
    fn take_tasks(&self, work: Work, thread: usize) {
        let (before, after) = self.runs.split_at(thread);
        let all = || {
            for CacheLine(run) in after.iter().chain(before) {
                let end = run.end.load(Relaxed);
                while run.next.load(Relaxed) < end {
                    let task = run.next.fetch_add(1, Relaxed);
                    if task < end {
                        work(task, thread);
                    }
                }
            }
        };
        // Unwinding past `run` would free what the other threads are still using.
        if catch_unwind(AssertUnwindSafe(all)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

impl Lookahead {
    fn follow(&mut self, run: &Run) {
        let start = run.upcoming.load(Relaxed);
        if start != self.start {
            *self = Self { start, fetched: 0 };
        }
    }

    /// Fetches a few lines, or else pauses.
    fn advance(&mut self) {
        if self.start == 0 || self.fetched >= LOOKAHEAD_BYTES {
            return std::hint::spin_loop();
        }
        for _ in 0..8 {
            Portable.prefetch_far(std::ptr::without_provenance(self.start + self.fetched));
            self.fetched += 64;
        }
    }
}

/// Waits for `done` without sleeping. False if `SPIN_TIME` passes first.
fn spin_until(done: impl Fn() -> bool, lookahead: &mut Lookahead) -> bool {
    let mut started = None;
    loop {
        for _ in 0..512 {
            if done() {
                return true;
            }
            lookahead.advance();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            return false;
        }
        // The thread that is being waited for may need this very core.
        thread::yield_now();
    }
}

/// A scratch value for each thread of a pool.
pub struct PerThread<T>(Vec<CacheLine<Mutex<T>>>);

impl<T> PerThread<T> {
    pub fn new(pool: &Pool, make: impl Fn() -> T) -> Self {
        Self((0..pool.threads()).map(|_| CacheLine(Mutex::new(make()))).collect())
    }

    pub fn get(&self, thread: usize) -> MutexGuard<'_, T> {
        lock(&self.0[thread].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_the_helpers_spin_or_sleep() {
        let mut pool = Pool::new(5).unwrap();
        for tasks in (0..2000).map(|round| round % 37) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |task, _| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
        while pool.shared.parked.load(SeqCst) < 4 {
            thread::sleep(SPIN_TIME);
        }
        let all_five = std::sync::Barrier::new(5);
        pool.run(5, |_, _| _ = all_five.wait());
    }

    #[test]
    #[should_panic(expected = "a task of the CPU backend panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(3).unwrap().run(30, |task, _| assert_ne!(task, 29));
    }
}
