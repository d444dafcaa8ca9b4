//! Sizes and plans `decode.cu`, and splits its keys.

use std::ops::Range;

use super::super::super::Target;
use super::super::super::kernel::Spec;
use super::super::super::upload::Upload;
use super::super::{Launch, Path, Work};
use super::{Item, Tiles};
use crate::Result;
use crate::ops::attention::{Sequence, Variant};

pub const DECODE_QUERIES: usize = 16;
const WARP_KEYS: usize = 16;
/// Keys are split at multiples of this, which all warps together step by or divide.
const TILE_KEYS: usize = 128;
/// One block merges all splits of a head, which takes longer than more of them would save.
const MAX_SPLITS: usize = 32;
/// The shortest split of an invariant plan, in tiles.
const INVARIANT_TILES: usize = 4;
/// Evicting its own lines first saves decode the write-back of others', but reads 3% slower. It
/// pays up to about this many bytes.
const SPARING_BYTES: usize = 256 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Decode {
    tiles: Tiles,
    warps: usize,
    stages: usize,
    /// The most items that an even split adds: a block for each multiprocessor.
    extra_items: usize,
}

impl Decode {
    pub fn new(variant: Variant, target: Target) -> Self {
        let tiles = Tiles::new(variant);
        // About 8 KiB in flight for each warp keep the memory busy, and more only slow it.
        let stages = (512 / tiles.key_bytes()).max(1);
        let extra_items = (target.multiprocessors / tiles.item_blocks()).max(1);
        let sizes = [8, 4, 2, 1].map(|warps| Self { tiles, warps, stages, extra_items });
        *sizes.iter().find(|size| size.shared_bytes() <= target.shared_bytes).unwrap_or(&sizes[3])
    }

    /// Of one warp's or one block's result.
    fn partial_bytes(&self) -> usize {
        DECODE_QUERIES * (self.tiles.value_depth + 4) * size_of::<f32>()
    }

    fn shared_bytes(&self) -> usize {
        let ring = self.stages * WARP_KEYS * self.tiles.key_bytes();
        let of_warp = ring.max(self.partial_bytes()).next_multiple_of(128);
        DECODE_QUERIES * self.tiles.query_bytes() + self.warps * of_warp
    }

    /// Cuts items into pieces of similar length. Those that are cut come first.
    fn split(&self, mut whole: Vec<Item>) -> Vec<Item> {
        let total = whole.iter().map(|item| tiles(item).len()).sum::<usize>();
        let even_share = total.div_ceil(self.extra_items).max(1);
        let share = if self.tiles.variant.invariant { INVARIANT_TILES } else { even_share };
        let splits = |item: &Item| tiles(item).len().div_ceil(share).clamp(1, MAX_SPLITS);
        let bytes = total * TILE_KEYS * self.tiles.item_blocks() * self.tiles.key_bytes();
        whole.sort_by_key(|item| (splits(item) == 1, usize::MAX - tiles(item).len()));
        let mut pieces = Vec::new();
        for item in &whole {
            let (splits, first_split, tiles) = (splits(item), pieces.len() as u32, tiles(item));
            let key = |split: usize| {
                let key = (tiles.start + tiles.len() * split / splits) * TILE_KEYS;
                (key as u32).clamp(item.first_key, item.end_key)
            };
            pieces.extend((0..splits).map(|split| Item {
                first_key: key(split),
                end_key: key(split + 1),
                first_split,
                splits: splits as u32,
                spares_cache: (bytes <= SPARING_BYTES).into(),
                ..*item
            }));
        }
        pieces
    }
}

fn tiles(item: &Item) -> Range<usize> {
    item.keys().start / TILE_KEYS..item.keys().end.div_ceil(TILE_KEYS)
}

impl Path for Decode {
    fn name(&self) -> &'static str {
        "general decode"
    }

    fn specs(&self) -> Vec<Spec> {
        let spec = self.tiles.spec(include_str!("decode.cu"), "decode", self.warps);
        let spec = spec.define("ROW_TILES", 1).define("WARP_KEYS", WARP_KEYS);
        vec![spec.define("STAGES", self.stages).shared(self.shared_bytes()).early()]
    }

    fn plan(&self, sequences: &[Sequence], room: Option<usize>, upload: &mut Upload) -> Work {
        let variant = &self.tiles.variant;
        let mut items = self.split(self.tiles.items(sequences, DECODE_QUERIES));
        let whole = room.map(|room| room * variant.sharing().div_ceil(DECODE_QUERIES));
        let (count, split) = match (variant.invariant, whole) {
            // An even split cuts only items of more than one share, into fewer than two per share.
            (false, None) => (items.len(), 2 * self.extra_items),
            (false, Some(whole)) => (whole + self.extra_items, 2 * self.extra_items),
            (true, None) => (items.len(), items.iter().filter(|item| item.splits > 1).count()),
            (true, Some(whole)) => [items.len().max(whole).next_power_of_two(); 2].into(),
        };
        items.resize(count, Item::default());
        let blocks = split * self.tiles.item_blocks();
        Work {
            items: upload.place_all(&items),
            scratch_bytes: blocks * self.partial_bytes(),
            counter_bytes: blocks * size_of::<u32>(),
            ..Work::default()
        }
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.tiles.launch(launch) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::attention::DataType;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn splits_cover_each_key_once_within_the_scratch(
            lengths in proptest::collection::vec(prop_oneof![0..200u32, 1..200_000u32], 1..256),
            kv_heads in 1..40usize,
            invariant: bool,
        ) {
            let variant = Variant::new(DataType::F16, kv_heads, kv_heads, 64);
            let decode = Decode::new(Variant { invariant, ..variant }, Target::H100);
            let item = |(row, keys): (i32, &u32)|
                Item { row, first_key: 333, end_key: 333 + keys, ..Item::default() };
            let whole: Vec<_> = (0..).zip(&lengths).map(item).collect();
            let pieces = decode.split(whole.clone());
            let last_cut = pieces.iter().rposition(|piece| piece.splits > 1).unwrap_or(0);
            prop_assert!(invariant || pieces.len() <= whole.len() + decode.extra_items);
            prop_assert!(invariant || last_cut < 2 * decode.extra_items);
            prop_assert_eq!(pieces.chunk_by(|a, b| a.row == b.row).count(), whole.len());
            for own in pieces.chunk_by(|a, b| a.row == b.row) {
                let item = whole[own[0].row as usize];
                prop_assert_eq!(own[0].keys().start..own[own.len() - 1].keys().end, item.keys());
                prop_assert!(own.windows(2).all(|pair| pair[0].end_key == pair[1].first_key));
                prop_assert!(own[1..].iter().all(|piece| piece.first_key % 128 == 0));
                let names_its_run = |piece: &Item|
                    pieces[piece.first_split as usize..][..piece.splits as usize] == *own;
                prop_assert!(own.iter().all(names_its_run));
                let alone = decode.split(vec![item]);
                let alike = alone.iter().map(Item::keys).eq(own.iter().map(Item::keys));
                prop_assert!(!invariant || alike);
            }
        }
    }
}
