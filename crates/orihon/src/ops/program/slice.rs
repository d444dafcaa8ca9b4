//! Some of a program's layers as a program.

use std::collections::HashMap;
use std::ops::Range;

use super::{Buffer, CacheGroup, CacheLayer, Epilogue, Form, Op, Program};
use crate::Result;
use crate::error::require;

/// The first also embeds, and the last also has the head or the pool.
pub struct Slice {
    pub program: Program,
    /// For each of its cache groups, the whole program's.
    pub groups: Vec<usize>,
}

impl Op {
    fn cache(&self) -> Option<CacheLayer> {
        match self {
            Self::RopeAndStore(op) => Some(op.cache),
            Self::Attend(op) => Some(op.cache),
            Self::Recur(op) => Some(op.cache),
            _ => None,
        }
    }

    fn cache_mut(&mut self) -> Option<&mut CacheLayer> {
        match self {
            Self::RopeAndStore(op) => Some(&mut op.cache),
            Self::Attend(op) => Some(&mut op.cache),
            Self::Recur(op) => Some(&mut op.cache),
            _ => None,
        }
    }
}

impl Program {
    /// The layers at which a slice may start or end.
    pub fn cuts(&self) -> Vec<usize> {
        (0..=self.layers.len()).filter(|&layer| self.check_cut(layer).is_ok()).collect()
    }

    pub fn slice(&self, layers: Range<usize>) -> Result<Slice> {
        let count = self.layers.len();
        require!(
            layers.start < layers.end && layers.end <= count,
            "there are no layers {layers:?}: the model has 0..{count}, and the end is excluded"
        );
        self.check_cut(layers.start).and(self.check_cut(layers.end))?;
        let mut ops = self.ops[self.op_at(layers.start)..self.op_at(layers.end)].to_vec();
        let mut groups = Vec::from_iter(ops.iter().filter_map(Op::cache).map(|cache| cache.group));
        groups.sort_unstable();
        groups.dedup();
        let mut own = Vec::from_iter(
            groups.iter().map(|&group| CacheGroup { layers: 0, ..self.groups[group] }),
        );
        let mut places = HashMap::new();
        for cache in ops.iter_mut().filter_map(Op::cache_mut) {
            *cache = *places.entry((cache.group, cache.layer)).or_insert_with(|| {
                let group = groups.partition_point(|&group| group < cache.group);
                own[group].layers += 1;
                CacheLayer { group, layer: own[group].layers - 1 }
            });
        }
        let (hidden_size, ropes) = (self.hidden_size, self.ropes.clone());
        Ok(Slice {
            program: Self { hidden_size, ops, groups: own, ropes, layers: Vec::new() },
            groups,
        })
    }

    fn op_at(&self, cut: usize) -> usize {
        if cut == 0 { 0 } else { self.layers.get(cut).copied().unwrap_or(self.ops.len()) }
    }

    fn check_cut(&self, layer: usize) -> Result<()> {
        let (before, after) = self.ops.split_at(self.op_at(layer));
        let kept =
            |op: &Op| op.cache().filter(|cache| self.groups[cache.group].form != Form::Scratch);
        let earlier = Vec::from_iter(before.iter().filter_map(kept));
        require!(
            !after.iter().filter_map(kept).any(|cache| earlier.contains(&cache)),
            "the model cannot be cut at layer {layer}: layers on both sides share a cache"
        );
        let gives = |op: &Op| matches!(op, Op::Embed(op) if op.output == Buffer::PerLayer);
        let takes = |op: &Op| matches!(op, Op::Linear(op) if matches!(op.epilogue, Epilogue::GateLayerInput(..)));
        require!(
            !(before.iter().any(gives) && after.iter().any(takes)),
            "the model cannot be cut at layer {layer}: each layer takes an embedding from the first"
        );
        Ok(())
    }
}
