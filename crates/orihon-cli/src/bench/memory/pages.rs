//! The time to commit and to release one page.

use anyhow::Result;
use orihon::internal::{self, Bytes};
use orihon::memory::Pool;
use serde::Serialize;

use super::setup::PAGE_BYTES;
use super::{Figures, Setup};

#[derive(Serialize)]
pub struct Pages {
    page_bytes: usize,
    commit_microseconds: f64,
    release_microseconds: f64,
}

pub fn measure(setup: &Setup) -> Result<Pages> {
    let pool = Pool::new(setup.bench.loading.hardware.device, 0)?;
    let page_bytes = pool.smallest_page_bytes().max(PAGE_BYTES);
    let (commit, release) = internal::time_pages(pool.device(), page_bytes)?;
    Ok(Pages { page_bytes, commit_microseconds: commit, release_microseconds: release })
}

impl Figures for Pages {
    const ROW: &str = "pages";

    fn lines(&self) -> Vec<(String, String)> {
        let line = |(verb, time)| {
            (format!("{verb} a page of {}", Bytes(self.page_bytes)), format!("{time:.1} µs"))
        };
        [("commit", self.commit_microseconds), ("release", self.release_microseconds)]
            .map(line)
            .into()
    }
}
