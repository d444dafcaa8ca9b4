//! Sizes and plans `prefill.cu`.

use std::cmp::Reverse;

use super::super::super::Target;
use super::super::super::kernel::Spec;
use super::super::super::upload::Upload;
use super::super::{Launch, Path, Work};
use super::Tiles;
use crate::Result;
use crate::ops::attention::{DataType, Sequence, Variant};

#[derive(Debug, Clone, Copy)]
pub struct Prefill {
    tiles: Tiles,
    warps: usize,
    /// Of sixteen queries, for each warp.
    row_tiles: usize,
    tile_keys: usize,
}

impl Prefill {
    pub fn new(variant: Variant, target: Target) -> Self {
        let tiles = Tiles::new(variant);
        let wide = tiles.product_type == DataType::F32;
        // Two tiles of queries halve the reads of shared memory, where registers allow.
        let roomy = !wide && !variant.bends() && !variant.drops() && tiles.value_depth <= 128;
        let row_tiles = if roomy && tiles.key_depth <= 192 { 2 } else { 1 };
        let sizes = [(4, if wide { 32 } else { 64 }), (4, 32), (4, 16), (2, 16), (1, 16)]
            .map(|(warps, tile_keys)| Self { tiles, warps, row_tiles, tile_keys });
        // With two blocks on a multiprocessor, one multiplies while the other waits.
        let paired = sizes[..2].iter().find(|size| 2 * size.shared_bytes() < target.shared_bytes);
        let alone = || sizes.iter().find(|size| size.shared_bytes() <= target.shared_bytes);
        *paired.or_else(alone).unwrap_or(&sizes[4])
    }

    fn queries(&self) -> usize {
        16 * self.row_tiles * self.warps
    }

    fn shared_bytes(&self) -> usize {
        self.queries() * self.tiles.query_bytes() + self.tile_keys * self.tiles.key_bytes()
    }
}

impl Path for Prefill {
    fn name(&self) -> &'static str {
        "general prefill"
    }

    fn specs(&self) -> Vec<Spec> {
        let spec = self.tiles.spec(include_str!("prefill.cu"), "prefill", self.warps);
        let spec = spec.define("ROW_TILES", self.row_tiles).define("WARP_KEYS", self.tile_keys);
        vec![spec.shared(self.shared_bytes())]
    }

    fn plan(&self, sequences: &[Sequence], _: Option<usize>, upload: &mut Upload) -> Work {
        let mut items = self.tiles.items(sequences, self.queries());
        items.sort_by_key(|item| Reverse(item.keys().len()));
        Work { items: upload.place_all(&items), ..Work::default() }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.tiles.launch(launch) }
    }
}
