//! The host's memory and cores.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod pages;

use std::path::PathBuf;
use std::{env, io};

use sysinfo::System;

use super::{AddressSpace, Addresses};
use crate::{Error, Result};

/// A multiple of the page size of every supported system.
pub const PAGE_BYTES: usize = 64 << 10;

/// Its pages start as zeros, and take memory only once they are written.
pub struct HostSpace;

impl AddressSpace for HostSpace {
    fn smallest_page_bytes(&self) -> usize {
        PAGE_BYTES
    }

    fn reserve(&self, bytes: usize) -> Result<Box<dyn Addresses>> {
        Ok(Box::new(pages::HostAddresses::reserve(bytes)?))
    }
}

fn no_addresses(bytes: usize, cause: io::Error) -> Error {
    Error::out_of_memory(format!(
        "cannot reserve {bytes} bytes of address space: {cause}; set a memory limit that fits the \
         system's (see `ulimit -v`)"
    ))
}

/// The error of the system call that has just failed.
fn page_failure(what: &str, bytes: usize) -> Error {
    let cause = io::Error::last_os_error();
    Error::out_of_memory(format!("{what} {bytes} bytes of host memory failed: {cause}"))
}

/// The memory that this process could take without swapping, within its container's limit.
pub fn available_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    // A container's `free_memory` counts its page cache as used, though that gives way.
    let contained = system.cgroup_limits().map(|c| c.total_memory.saturating_sub(c.rss));
    system.available_memory().min(contained.unwrap_or(u64::MAX)) as usize
}

/// For what can be made again.
pub fn cache_folder() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("orihon"))
}

/// The cores that this process may use. It follows affinity masks and container quotas, and counts
/// hyperthreads once, since they share the units that the kernels saturate.
pub fn cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(System::physical_core_count().unwrap_or(usize::MAX)).max(1)
}

/// Bounds what `trim_heap` cannot return: the free end of each thread's arena, which glibc lets
/// grow to 64 MiB. It sets the whole process's allocator, so the library never calls it.
pub fn bound_spare_heap() {
    // SAFETY: these only set thresholds.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // Setting either ends the adaptation of both, and this is where the other would arrive.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20)
    };
}

/// Returns freed heap memory to the system. glibc keeps what lies between live allocations.
pub fn trim_heap() {
    // SAFETY: it only releases memory that is free.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0)
    };
}
