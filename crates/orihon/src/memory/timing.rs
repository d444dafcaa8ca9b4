//! What one page costs.

use std::time::Instant;

use super::Pool;
use crate::{Device, Result};

const ROUNDS: usize = 8;
/// Enough pages for a round to cover this, within `1..=32`.
const ROUND_BYTES: usize = 256 << 20;

/// The median microseconds to commit one page, and to release one. The host finds memory only when
/// it is touched, so there a commit includes writing to all of it.
pub fn time_pages(device: Device, page_bytes: usize) -> Result<(f64, f64)> {
    let pool = Pool::new(device, usize::MAX)?;
    let count = (ROUND_BYTES / page_bytes.max(1)).clamp(1, 32);
    let mut region = pool.client(0, usize::MAX)?.reserve(count * page_bytes, page_bytes)?;
    let pages = (0..count).map(|page| page * page_bytes..(page + 1) * page_bytes);
    let (mut commits, mut releases) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for page in pages.clone() {
            commits.push(microseconds(|| {
                region.commit(page.clone())?;
                if pool.device() == Device::Cpu {
                    region.slice_mut(page)?.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
                }
                Ok(())
            })?);
        }
        for page in pages.clone() {
            releases.push(microseconds(|| region.release(page))?);
        }
    }
    Ok((median(commits), median(releases)))
}

fn microseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6)
}

/// There is at least one value.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
