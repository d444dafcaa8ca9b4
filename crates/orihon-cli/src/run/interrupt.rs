//! Ctrl-C as the end of an answer instead of the process.

use std::future::poll_fn;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use anyhow::{Context, Result};
use futures_util::task::AtomicWaker;
use orihon::{Answer, Event};

static PRESSED: AtomicBool = AtomicBool::new(false);
static READER: AtomicWaker = AtomicWaker::new();

/// Proof that Ctrl-C is being caught.
pub struct Interrupt(());

impl Interrupt {
    pub fn catch() -> Result<Self> {
        let handler = || {
            PRESSED.store(true, Ordering::SeqCst);
            READER.wake();
        };
        ctrlc::set_handler(handler).context("cannot catch Ctrl-C")?;
        Ok(Self(()))
    }

    pub fn forget_earlier_presses(&self) {
        PRESSED.store(false, Ordering::SeqCst);
    }

    /// The answer's events until Ctrl-C, which also ends the wait for one.
    pub fn until_pressed(&self, mut answer: Answer) -> impl Iterator<Item = orihon::Result<Event>> {
        iter::from_fn(move || {
            pollster::block_on(poll_fn(|context| {
                READER.register(context.waker());
                if PRESSED.load(Ordering::SeqCst) {
                    return Poll::Ready(None);
                }
                answer.poll_next(context)
            }))
        })
    }
}
