//! Copies blocks on the device, and between it and the host.

use super::{WgpuLibrary, rows};
use crate::Result;
use crate::backend::wgpu::call::Bound;
use crate::backend::wgpu::kernel::Window;
use crate::ops::attention::{Place, View};

/// Blocks cross to and from the host in about this much at a time.
const STAGING_BYTES: usize = 16 << 20;

/// # Safety
/// As for `Library::copy_blocks`.
pub unsafe fn copy(library: &WgpuLibrary, caches: &[[View; 2]], pairs: &[[u32; 2]]) -> Result<()> {
    let bind = |view: &View| {
        // SAFETY: the caller's promise.
        (view.place != Place::Host).then(|| unsafe { library.bind("a cache", view) }).transpose()
    };
    let bound = caches.iter().map(|[from, to]| Ok([bind(from)?, bind(to)?]));
    let (bound, mut calls) = (bound.collect::<Result<Vec<_>>>()?, Vec::new());
    let list = Window::whole(&library.gpu().filled(pairs.as_flattened())?);
    for ([from, to], bound) in caches.iter().zip(&bound) {
        let mut batches = pairs.chunks((STAGING_BYTES / block_bytes(from)).max(1));
        // SAFETY: the caller's promise.
        unsafe {
            match bound {
                [Some(from), Some(to)] => {
                    calls.push(rows::copy([from, to], list.clone(), pairs.len()));
                }
                [Some(from), None] => {
                    batches.try_for_each(|own| to_host(library, from, to, own))?
                }
                [None, Some(to)] => {
                    batches.try_for_each(|own| from_host(library, from, to, own))?
                }
                [None, None] => pairs.iter().for_each(|&pair| from.copy_block(to, pair)),
            }
        }
    }
    library.kernels.run(calls)
}

fn block_bytes(view: &View) -> usize {
    view.shape[1] * view.shape[2] * view.row_bytes()
}

/// `count` blocks like those of `cache`, with no gaps.
fn dense(cache: &View, count: usize, address: usize) -> View {
    let [_, slots, heads, columns] = cache.shape;
    View::dense(Place::Host, address as u64, cache.data_type, [count, slots, heads, columns])
}

fn copy_on_device(
    library: &WgpuLibrary,
    caches: [&Bound<Window>; 2],
    pairs: Vec<[u32; 2]>,
) -> Result<()> {
    let list = Window::whole(&library.gpu().filled(pairs.as_flattened())?);
    library.kernels.run(vec![rows::copy(caches, list, pairs.len())])
}

/// # Safety
/// `to` is writable host memory that has these blocks.
unsafe fn to_host(
    library: &WgpuLibrary,
    from: &Bound<Window>,
    to: &View,
    pairs: &[[u32; 2]],
) -> Result<()> {
    let bytes = pairs.len() * block_bytes(to);
    let buffer = library.gpu().storage(bytes)?;
    let staged = Bound { view: dense(to, pairs.len(), 0), buffer: Window::whole(&buffer) };
    let inward = (0..).zip(pairs).map(|(place, pair)| [pair[0], place]);
    copy_on_device(library, [from, &staged], inward.collect())?;
    let copy = library.gpu().download(&buffer, bytes)?;
    let staged = dense(to, pairs.len(), copy.as_ptr().expose_provenance());
    for (place, pair) in (0..).zip(pairs) {
        // SAFETY: the caller's promise, and `copy` holds a block for each pair.
        unsafe { staged.copy_block(to, [place, pair[1]]) };
    }
    Ok(())
}

/// # Safety
/// `from` is host memory that has these blocks.
unsafe fn from_host(
    library: &WgpuLibrary,
    from: &View,
    to: &Bound<Window>,
    pairs: &[[u32; 2]],
) -> Result<()> {
    let mut words = vec![0u32; (pairs.len() * block_bytes(from)).div_ceil(4)];
    let staged = dense(from, pairs.len(), words.as_mut_ptr().expose_provenance());
    for (place, pair) in (0..).zip(pairs) {
        // SAFETY: the caller's promise, and `words` has room for a block for each pair.
        unsafe { from.copy_block(&staged, [pair[0], place]) };
    }
    let buffer = Window::whole(&library.gpu().filled(&words)?);
    let staged = Bound { view: dense(from, pairs.len(), 0), buffer };
    let outward = (0..).zip(pairs).map(|(place, pair)| [place, pair[1]]);
    copy_on_device(library, [&staged, to], outward.collect())?;
    library.gpu().finish()
}
