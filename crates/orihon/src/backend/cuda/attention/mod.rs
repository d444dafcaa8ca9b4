//! Attention on a GPU, for the engine and the library alike.
//!
//! A [`Route`] sends the sequences with few queries down one [`Path`], and the others down another.

pub mod backward;
mod general;
mod hopper;
mod scoring;

use std::sync::Arc;

use super::Target;
use super::kernel::{Kernel, Spec};
use super::upload::{Records, Upload, Uploaded};
use crate::Result;
use crate::backend::library::Inputs;
use crate::device::cuda::{Address, Stream};
use crate::ops::attention::{Operands, Sequence, Variant};

/// A family of kernels, set up for one variant.
pub trait Path: Send + Sync {
    /// For people.
    fn name(&self) -> &'static str;

    fn specs(&self) -> Vec<Spec>;

    /// Places its records for `sequences` in `upload`.
    ///
    /// `room` is given to a path for few queries when there are at most that many sequences, of one
    /// token each. The work should then depend on that number alone, so that a graph can be kept.
    fn plan(&self, sequences: &[Sequence], room: Option<usize>, upload: &mut Upload) -> Work;

    /// # Safety
    /// The launch holds this path's kernels and its work, with operands that fit the sequences and
    /// are aligned if [`is_aligned`] says so.
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;
}

/// All that a path's launches depend on, apart from the operands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Work {
    /// Nothing is launched without them.
    pub items: Records,
    /// Those of a kernel that runs before or after.
    pub others: Records,
    pub scratch_bytes: usize,
    /// Of counters that are zero between launches.
    pub counter_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub stream: &'a Stream,
    /// In the order of the path's specs.
    pub kernels: &'a [Arc<Kernel>],
    /// The path's own, but for its scale.
    pub variant: &'a Variant,
    pub operands: &'a Operands,
    pub inputs: Inputs,
    pub work: Work,
    /// A sequence's `source` counts from the start of its lists.
    pub upload: Uploaded,
    /// Only this path writes them.
    pub scratch: Address,
    pub counters: Address,
}

pub struct Route {
    pub variant: Variant,
    /// For many queries, and for few.
    pub paths: [Box<dyn Path>; 2],
    /// Whether all sequences take the first. It splits no keys, and tiles them at fixed positions,
    /// so a token gets the same bits whether it is prefilled or decoded.
    pub one_path: bool,
}

impl Route {
    pub fn new(variant: Variant, target: Target) -> Self {
        fn boxed(path: impl Path + 'static) -> Box<dyn Path> {
            Box::new(path)
        }
        let on_hopper = target.on_hopper && is_aligned(&variant);
        let latent = hopper::Latent::new(variant, target);
        if let Some(latent) = latent.filter(|_| on_hopper && !variant.drops()) {
            return Self {
                variant,
                paths: [boxed(latent.prefill()), boxed(latent)],
                one_path: false,
            };
        }
        let many = hopper::Fp8Prefill::new(variant, target).filter(|_| !variant.drops()).map(boxed);
        let many = many.or_else(|| hopper::Prefill::new(variant, target).map(boxed));
        let many = many.filter(|_| on_hopper);
        let many = many.unwrap_or_else(|| boxed(general::Prefill::new(variant, target)));
        let few = boxed(general::Decode::new(variant, target));
        Self { variant, paths: [many, few], one_path: false }
    }

    /// `room` is as for [`Path::plan`].
    pub fn plan(
        &self,
        sequences: &[Sequence],
        room: Option<usize>,
        upload: &mut Upload,
    ) -> [Work; 2] {
        if self.one_path {
            // The rows that only pad the step see one key each, which keeps the work's size.
            let padding = (sequences.len()..room.unwrap_or(0))
                .flat_map(|row| sequences.first().map(|&first| Sequence { row, keys: 1, ..first }));
            let all = Vec::from_iter(sequences.iter().copied().chain(padding));
            return [self.paths[0].plan(&all, None, upload), Work::default()];
        }
        // A tensor map cannot describe no keys. Decode has no dropout.
        let (decodes, room) = (!self.variant.drops(), room.filter(|_| !self.variant.drops()));
        let (few, many): (Vec<_>, Vec<_>) = sequences.iter().partition(|sequence| {
            let queries = sequence.tokens * self.variant.sharing();
            decodes && (sequence.tokens == 1 || queries <= general::DECODE_QUERIES)
                || sequence.keys == 0
        });
        [self.paths[0].plan(&many, None, upload), self.paths[1].plan(&few, room, upload)]
    }
}

/// Whether all rows are whole pieces of 16 bytes. The kernels then need them to start on such too.
pub fn is_aligned(variant: &Variant) -> bool {
    let rows = [
        (variant.query_type, variant.key_size),
        (variant.cache_type, variant.stored_key_size()),
        (variant.cache_type, variant.value_size),
        (variant.output_type, variant.value_size),
    ];
    rows.iter().all(|(data_type, columns)| (data_type.bytes() * columns).is_multiple_of(16))
}
