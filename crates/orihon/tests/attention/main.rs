//! The attention library on the CPU, as another program sees it.

mod bad_cache_input;
mod bad_plans;
mod bad_runs;
mod pytorch;
mod training;

use std::fmt::Debug;

use orihon::attention::Context;
use orihon::{ErrorKind, Result};

/// What outputs hold before a call that has to leave them alone.
const UNTOUCHED: f32 = -7.0;

fn context() -> Context {
    Context::cpu(Some(2)).unwrap()
}

#[track_caller]
fn refused<T: Debug>(result: Result<T>, cause: &str) {
    let error = result.expect_err(cause);
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert!(error.to_string().contains(cause), "{error:?} does not say {cause:?}");
}

/// `call` gets a buffer for its outputs.
#[track_caller]
fn refused_untouched(cause: &str, call: impl FnOnce(&mut [f32]) -> Result<()>) {
    let mut output = [UNTOUCHED; 1024];
    refused(call(&mut output), cause);
    assert!(output.iter().all(|number| *number == UNTOUCHED), "{cause}: an output was written");
}
