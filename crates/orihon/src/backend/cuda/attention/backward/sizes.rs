//! Chooses between `hopper.cu` and `general.cu`, and sizes their tiles.

use super::super::super::Target;
use super::super::super::hopper::{SHARED_BYTES, TILES, WGMMA};
use super::super::super::kernel::Spec;
use super::super::scoring::{self, SCORES};
use super::super::{general, hopper, is_aligned};
use super::Pass;
use crate::backend::backward::{Side, Tiling};
use crate::ops::attention::{Batch, DataType, Variant};

const ITEMS: &str = include_str!("items.cuh");
/// The most columns whose sums fit a warp's registers.
const SUMMED_COLUMNS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Method {
    pub variant: Variant,
    pub tiling: Tiling,
    /// The columns of a query's sums in scratch memory. Only Hopper's kernel has any.
    pub summed_depth: usize,
    /// The rows that pass by at a time.
    passing: usize,
}

impl Method {
    pub fn new(variant: Variant, target: Target, batch: &Batch) -> Self {
        let hopper = Self::on_hopper(variant).filter(|_| target.on_hopper);
        hopper.filter(|own| own.suits(batch)).unwrap_or_else(|| Self::general(variant, target))
    }

    pub fn on_hopper(variant: Variant) -> Option<Self> {
        let depth = variant.key_size.max(variant.value_size).next_multiple_of(64);
        let covered = depth <= 128 && variant.query_type != DataType::F32 && is_aligned(&variant);
        let tiling = Tiling { queries: 2 * 64 * 64 / depth, keys: 128 };
        let method = Self { variant, tiling, summed_depth: depth, passing: tiling.queries };
        (covered && !variant.invariant).then_some(method)
    }

    pub fn general(variant: Variant, target: Target) -> Self {
        let sized = |(kept, passing)| Self {
            variant,
            tiling: Tiling { queries: kept, keys: kept },
            summed_depth: 0,
            passing,
        };
        let sizes = [(64, 64), (64, 32), (64, 16), (32, 16), (16, 16)].map(sized);
        // Sums, and two tiles of scores, have to fit the registers.
        let is_small =
            variant.key_size + variant.value_size <= 128 && variant.query_type != DataType::F32;
        let mut sizes = sizes[usize::from(!is_small)..].iter();
        // With two blocks on a multiprocessor, one multiplies while the other waits.
        let paired = sizes.clone().take(2).find(|own| 2 * own.shared_bytes() < target.shared_bytes);
        let alone = sizes.find(|own| own.shared_bytes() <= target.shared_bytes);
        paired.or(alone).copied().unwrap_or(sized((16, 16)))
    }

    /// For people.
    pub fn name(&self) -> &'static str {
        if self.summed_depth > 0 { "Hopper backward" } else { "general backward" }
    }

    /// In the order of their launches.
    pub fn passes(&self) -> Vec<(Pass, Spec)> {
        let small = |entry| self.spec(&[ITEMS, include_str!("notes.cu")], entry, 128);
        let mut passes = vec![(Pass::Of(Side::Queries), small("take_notes"))];
        if self.summed_depth > 0 {
            passes.push((Pass::OnHopper, self.hoppers_spec()));
            passes.push((Pass::Of(Side::Queries), small("gather_sums")));
        } else {
            let together = self.depths().iter().sum::<usize>() <= SUMMED_COLUMNS;
            passes.push(self.general_pass(Side::Keys, [true, together]));
            passes.extend((!together).then(|| self.general_pass(Side::Keys, [false, true])));
            passes.push(self.general_pass(Side::Queries, [true, false]));
        }
        passes.extend(self.variant.sinks.then(|| (Pass::Sinks, small("sum_sinks"))));
        passes
    }

    /// A tensor map cannot describe no rows, and many short sequences would waste scratch memory.
    fn suits(&self, batch: &Batch) -> bool {
        let (tokens, keys) =
            batch.all().fold((0, 0), |all, own| (all.0 + own.tokens, all.1 + own.keys));
        tokens > 0 && keys > 0 && self.tiling.noted(batch) <= (2 * tokens).max(tokens + 4096)
    }

    fn depths(&self) -> [usize; 2] {
        [self.variant.key_size, self.variant.value_size].map(|size| size.next_multiple_of(16))
    }

    /// Of `general.cu`.
    fn shared_bytes(&self) -> usize {
        let row = |depth: usize| (depth * self.variant.query_type.bytes()).next_multiple_of(128);
        (self.tiling.keys + 2 * self.passing) * self.depths().map(row).iter().sum::<usize>()
    }

    fn spec(&self, sources: &[&'static str], entry: &'static str, threads: usize) -> Spec {
        scoring::specialise(
            Spec::new(&[&[SCORES], sources].concat(), entry, threads),
            &self.variant,
        )
        .define("ALIGNED", is_aligned(&self.variant))
        .define("QUERIES", self.tiling.queries)
        .define("SUMMED_DEPTH", self.summed_depth)
    }

    fn general_pass(&self, side: Side, [first, values]: [bool; 2]) -> (Pass, Spec) {
        let sources = [general::ROWS, general::PRODUCTS, ITEMS, include_str!("general.cu")];
        let spec = (self.spec(&sources, "sum_gradients", 2 * self.tiling.keys))
            .format("PRODUCT", self.variant.query_type)
            .format("TILE", self.variant.query_type)
            .define("KEY_DEPTH", self.depths()[0])
            .define("VALUE_DEPTH", self.depths()[1])
            .define("PASSING", self.passing)
            .define("BY_KEYS", side == Side::Keys)
            .define("SUMS_FIRST", first)
            .define("SUMS_VALUES", values);
        (Pass::Of(side), spec.shared(self.shared_bytes()))
    }

    fn hoppers_spec(&self) -> Spec {
        let sources = [TILES, WGMMA, hopper::PRODUCTS, ITEMS, include_str!("hopper.cu")];
        self.spec(&sources, "sum_gradients_on_hopper", 384).shared(SHARED_BYTES)
    }
}
