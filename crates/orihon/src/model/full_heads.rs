//! The heads of the layers with no window, where a config gives those their own.

use super::dimensions::Dimensions;
use super::kinds::Kind;
use crate::Result;
use crate::checkpoint::Json;

const OVERRIDES: &str = "per_layer_config";

pub struct FullHeads {
    /// The key heads, and their size.
    pub heads: Option<[usize; 2]>,
    /// The layers that the config names, if it does.
    layers: Option<Vec<usize>>,
}

impl FullHeads {
    /// From the settings for each layer, or else from the fields for all such layers.
    pub fn read(config: &Json, has_own_count: bool) -> Result<Self> {
        let heads = |own: &Json| Dimensions::read(own).map(|own| [own.kv_heads, own.head_size]);
        let Some(overrides) = config.child(OVERRIDES)? else {
            let renamed = [
                ("global_head_dim", "head_dim"),
                ("num_global_key_value_heads", "num_key_value_heads"),
            ];
            let own = config.replaced(&renamed[..1 + usize::from(has_own_count)]);
            return Ok(Self { heads: Some(heads(&own)?), layers: None });
        };
        let (mut found, mut layers) = (None, Vec::new());
        for key in overrides.keys() {
            let own = overrides.required_child(key)?;
            if let Some(other) =
                own.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(key))
            {
                return Err(own.fault(other, "cannot differ from layer to layer"));
            }
            let own = heads(&config.with(overrides.value(key).cloned().unwrap_or_default()))?;
            if found.replace(own).is_some_and(|other| other != own) {
                return Err(overrides.fault(key, "differs from the other full_attention layers"));
            }
            layers.push(key.parse().map_err(|_| overrides.fault(key, "is not a layer's number"))?);
        }
        layers.sort_unstable();
        Ok(Self { heads: found, layers: found.map(|_| layers) })
    }

    pub fn check(&self, config: &Json, kinds: &[Kind]) -> Result<()> {
        let full = (0..kinds.len()).filter(|&index| kinds[index] == Kind::Full);
        if self.layers.as_ref().is_some_and(|own| !full.eq(own.iter().copied())) {
            return Err(
                config.fault(OVERRIDES, "must name all full_attention layers and no others")
            );
        }
        Ok(())
    }
}
