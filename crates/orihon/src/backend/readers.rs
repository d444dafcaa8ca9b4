//! The threads that read weights and upload them to a GPU.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{iter, thread};

use crate::{Error, Result};

/// More than this only compete for the bus.
const MAX_READERS: usize = 16;

/// Calls `read` once on each thread, with the tasks that it claims. A failure ends all claims.
pub fn share_out<'a, T: Sync>(
    tasks: &'a [T],
    threads: usize,
    read: impl Fn(&mut dyn Iterator<Item = &'a T>) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut claims = iter::from_fn(|| tasks.get(next.fetch_add(1, Relaxed)));
        read(&mut claims).inspect_err(|_| next.store(tasks.len(), Relaxed))
    };
    thread::scope(|scope| {
        let count = threads.min(MAX_READERS).min(tasks.len());
        let readers = Vec::from_iter((0..count).map(|_| scope.spawn(work)));
        let panicked = |_| Error::device("a thread that reads weights panicked");
        readers.into_iter().map(|own| own.join().map_err(panicked)?).fold(Ok(()), Result::and)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_is_claimed_once_and_a_failure_is_returned() {
        let tasks = Vec::from_iter((0..100).map(|_| AtomicUsize::new(0)));
        let outcome = share_out(&tasks, 4, |claims| {
            claims.for_each(|task| _ = task.fetch_add(1, Relaxed));
            Err(Error::device("lost"))
        });
        assert_eq!(outcome, Err(Error::device("lost")));
        assert!(tasks.iter().all(|task| task.load(Relaxed) == 1));
    }
}
