//! Copies blocks on the device, and between it and the host.

use super::{WgpuLibrary, rows};
use crate::Result;
use crate::backend::staging::{self, block_bytes};
use crate::backend::wgpu::call::Bound;
use crate::backend::wgpu::kernel::Window;
use crate::ops::attention::{Place, View};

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
        let mut batches = pairs.chunks((staging::BYTES / block_bytes(from)).max(1));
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

fn copy_on_device(
    library: &WgpuLibrary,
    caches: [&Bound<Window>; 2],
    pairs: &[[u32; 2]],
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
    let staged = Bound { view: staging::view(to, pairs.len(), 0), buffer: Window::whole(&buffer) };
    let [inward, outward] = staging::halves(pairs);
    copy_on_device(library, [from, &staged], &inward)?;
    let copy = library.gpu().download(&buffer, bytes)?;
    let staged = staging::view(to, pairs.len(), copy.as_ptr().expose_provenance());
    // SAFETY: the caller's promise, and `copy` holds a block for each pair.
    outward.into_iter().for_each(|pair| unsafe { staged.copy_block(to, pair) });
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
    let staged = staging::view(from, pairs.len(), words.as_mut_ptr().expose_provenance());
    let [inward, outward] = staging::halves(pairs);
    // SAFETY: the caller's promise, and `words` has room for a block for each pair.
    inward.into_iter().for_each(|pair| unsafe { from.copy_block(&staged, pair) });
    let buffer = Window::whole(&library.gpu().filled(&words)?);
    let staged = Bound { view: staging::view(from, pairs.len(), 0), buffer };
    copy_on_device(library, [&staged, to], &outward)?;
    library.gpu().finish()
}
