//! What only a GPU's pages have to do.

use std::ptr;

use cudarc::driver::sys;

use super::mirror::Marker;
use super::{far_pages_keep_their_own_contents, unlimited};
use crate::device::cuda::{Gpu, cards, output};
use crate::memory::{Access, Pool};
use crate::{Device, ErrorKind};

fn current_context() -> sys::CUcontext {
    // SAFETY: the driver has started, and the call writes the handle.
    unsafe { output("asking for the context", |out| sys::cuCtxGetCurrent(out)) }.unwrap()
}

#[test]
fn an_absent_gpu_is_an_error() {
    assert!(!Pool::supports(Device::Cuda(1000)));
    assert_eq!(Pool::new(Device::Cuda(1000), 0).unwrap_err().kind(), ErrorKind::Device);
    // SAFETY: null is refused before it is used.
    assert!(unsafe { Pool::in_cuda_context(ptr::null_mut(), 0) }.is_err());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_calls_leave_any_threads_context_alone() {
    let exercise = |pool: Pool| {
        let (before, page) = (current_context(), pool.smallest_page_bytes());
        let mut region = pool.client(0, usize::MAX).unwrap().reserve(4 * page, page).unwrap();
        region.commit(0..4 * page).unwrap();
        region.set_access(0..page, Access::Read).unwrap();
        region.release(page..3 * page).unwrap();
        drop((region, pool));
        assert_eq!(current_context(), before);
    };
    assert!(Pool::supports(Device::Cuda(0)));
    let primary = Pool::new(Device::Auto, usize::MAX).unwrap();
    assert_eq!((primary.device(), current_context()), (Device::Cuda(0), ptr::null_mut()));
    exercise(primary.clone());

    let gpu = Gpu::open(&cards().unwrap().1[0]).unwrap();
    let context = current_context();
    // SAFETY: `gpu` keeps the context until the end.
    let borrowed = unsafe { Pool::in_cuda_context(context.cast(), usize::MAX) }.unwrap();
    assert_eq!(current_context(), context);
    exercise(primary);
    std::thread::spawn(move || exercise(borrowed)).join().unwrap();
    drop(gpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_far_pages_keep_their_own_contents() {
    far_pages_keep_their_own_contents(Device::Cuda(0));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_memory_that_the_card_lacks_is_refused_cleanly() {
    let (pool, client) = unlimited(Device::Cuda(0));
    let page =
        (2 * cards().unwrap().1[0].memory_bytes).next_multiple_of(pool.smallest_page_bytes());
    let mut region = client.reserve(page, page).unwrap();
    let error = region.commit(0..page).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains(&format!("needs {page} bytes")), "{error}");
    assert_eq!(pool.statistics().committed_bytes(), 0);
}

/// Other tests change the card's free memory meanwhile, so this goes through twice all of it.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_released_and_dropped_pages_go_back_to_the_card() {
    let (pool, client) = unlimited(Device::Cuda(0));
    let page =
        (cards().unwrap().1[0].memory_bytes / 128).next_multiple_of(pool.smallest_page_bytes());
    let (marker, mut kept) = (Marker::on(pool.device()), client.reserve(2 * page, page).unwrap());
    for round in 0..128 {
        kept.commit(0..2 * page).unwrap();
        marker.write(&mut kept, page, round);
        assert_eq!(marker.read(&kept, page), round);
        kept.release(0..2 * page).unwrap();
        client.reserve(2 * page, page).unwrap().commit(0..2 * page).unwrap();
    }
}
