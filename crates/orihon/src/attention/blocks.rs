//! Copying whole blocks of paged caches.

use std::collections::HashSet;

use super::operands::expect;
use super::{Context, Tensor, TensorMut, require};
use crate::Result;
use crate::ops::attention::{Place, View};

impl Context {
    /// Within each of `caches`, copies each `(from, to)` of `blocks`. Give it the keys and the
    /// values of all layers at once. No block may be written twice, or both read and written.
    ///
    /// ```
    /// use orihon::attention::{Context, TensorMut};
    ///
    /// // Two blocks of eight slots, with one head of one column.
    /// let mut cache = [[1.0; 8], [0.0; 8]].concat();
    /// Context::cpu(Some(1))?.copy_blocks([TensorMut::new(&mut cache, &[2, 8, 1, 1])], &[(0, 1)])?;
    /// assert_eq!(cache, [1.0; 16]);
    /// # Ok::<(), orihon::Error>(())
    /// ```
    pub fn copy_blocks<'a>(
        &self,
        caches: impl IntoIterator<Item = TensorMut<'a>>,
        blocks: &[(u32, u32)],
    ) -> Result<()> {
        let place = self.library().place();
        let view = |(index, cache): (usize, TensorMut)| {
            cache.blocks(&format!("cache {index}"), place).map(|view| [view; 2])
        };
        let caches = caches.into_iter().enumerate().map(view).collect::<Result<Vec<_>>>()?;
        let written = written_once(blocks)?;
        let both = blocks.iter().map(|(from, _)| from).find(|from| written.contains(from));
        require!(both.is_none(), "block {} is both read and written", both.unwrap_or(&0));
        self.copy(caches, blocks)
    }

    /// For each `(from, to)` of `caches`, copies each `(from, to)` of `blocks` from the one to the
    /// other. The two have the same type, scale and shape of block, and any strides.
    ///
    /// On a GPU either may be on the host, and the call then waits for the copy.
    pub fn swap_blocks<'a>(
        &self,
        caches: impl IntoIterator<Item = (Tensor<'a>, TensorMut<'a>)>,
        blocks: &[(u32, u32)],
    ) -> Result<()> {
        let reachable = |place| if place == Place::Host { place } else { self.library().place() };
        let views = |(index, (from, to)): (usize, (Tensor, TensorMut))| {
            let name = format!("the target of cache {index}");
            let from =
                from.blocks(&format!("the source of cache {index}"), reachable(from.place()))?;
            let to = to.blocks(&name, reachable(to.tensor().place()))?;
            let [_, slots, heads, columns] = from.shape;
            expect(&name, &to, from.data_type, [to.shape[0], slots, heads, columns])?;
            require!(to.scale == from.scale, "{name}: expected the scale {}", from.scale);
            Ok([from, to])
        };
        let caches = caches.into_iter().enumerate().map(views).collect::<Result<Vec<_>>>()?;
        written_once(blocks)?;
        self.copy(caches, blocks)
    }

    fn copy(&self, mut caches: Vec<[View; 2]>, blocks: &[(u32, u32)]) -> Result<()> {
        let blocks: Vec<[u32; 2]> = blocks.iter().map(|&pair| pair.into()).collect();
        for side in 0..2 {
            let Some(highest) = blocks.iter().map(|pair| pair[side]).max() else { return Ok(()) };
            for (index, count) in caches.iter().map(|views| views[side].shape[0]).enumerate() {
                require!(
                    (highest as usize) < count,
                    "cache {index}: no block {highest} of {count}"
                );
            }
        }
        caches.retain(|[from, _]| !from.shape.contains(&0));
        // SAFETY: the shapes and blocks were checked, and the tensors borrow the memory.
        unsafe { self.library().copy_blocks(&caches, &blocks) }
    }
}

fn written_once(blocks: &[(u32, u32)]) -> Result<HashSet<u32>> {
    let mut written = HashSet::new();
    for &(_, to) in blocks {
        require!(written.insert(to), "block {to} is written twice");
    }
    Ok(written)
}
