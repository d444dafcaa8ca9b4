//! What Gemma 4's config adds to Gemma 3's.

use serde_json::json;

use super::super::gemma;
use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::Norms;
use crate::model::decoder::{Decoder, Style};
use crate::model::dimensions::{Dimensions, MAX_WIDTH};
use crate::model::kinds::Kind;
use crate::model::mixture::Mixture;
use crate::model::rope::Rotation;

const OVERRIDES: &str = "per_layer_config";

pub struct Extras {
    /// The width of each layer's own embedding, or 0.
    pub layer_input: usize,
    /// The layers from here on have no keys, and read those of the last of their kind that has.
    pub first_sharing: usize,
    /// Whether those layers have twice the inner width.
    pub doubles: bool,
    /// Whether layers with no window take their values from the keys' matrix.
    pub keys_are_values: bool,
    pub mixture: Option<Mixture>,
}

pub fn read(config: &Json) -> Result<(Decoder, Extras)> {
    let config = &gemma::with_defaults(&config.or(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
        "global_head_dim": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {},
            "full_attention":
                {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })));
    let flag = |key| config.get(key).map(|flag| flag.unwrap_or(false));
    let keys_are_values = flag("attention_k_eq_v")?;
    let (full_heads, own_heads) = full_heads(config, keys_are_values)?;
    let style = Style {
        norms: Norms::Rms,
        rotation: Rotation::Proportional,
        full_heads,
        ..gemma::style(6)
    };
    let mut decoder = gemma::decoder(config, &style)?;
    decoder.attentions().for_each(|attention| attention.scale = 1.0);

    let Dimensions { layers, vocabulary, .. } = decoder.dimensions;
    let kinds = Vec::from_iter(decoder.layers.iter().map(|layer| layer.kind));
    if kinds[layers - 1] != Kind::Full {
        return Err(config.fault("layer_types", "must end with full_attention"));
    }
    let full = (0..layers).filter(|&index| kinds[index] == Kind::Full);
    if own_heads.is_some_and(|own| !full.eq(own)) {
        return Err(config.fault(OVERRIDES, "must name all full_attention layers and no others"));
    }
    let first_sharing = layers - config.count("num_kv_shared_layers", layers)?.unwrap_or(0);
    if kinds.iter().any(|kind| !kinds[..first_sharing].contains(kind)) {
        return Err(config.fault("num_kv_shared_layers", "leaves a kind of layer without keys"));
    }
    let layer_input = config.count("hidden_size_per_layer_input", MAX_WIDTH / layers)?.unwrap_or(0);
    if layer_input > 0 {
        let is_all = |size| size == vocabulary as f64;
        config.number("vocab_size_per_layer_input", "the same as vocab_size", is_all)?;
    }
    let keys = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let mixture =
        flag("enable_moe_block")?.then(|| Mixture::read(config, keys, decoder.activation));
    let (doubles, mixture) = (flag("use_double_wide_mlp")?, mixture.transpose()?);
    Ok((decoder, Extras { layer_input, first_sharing, doubles, keys_are_values, mixture }))
}

/// The heads of layers with no window, and which layers they are if the config lists them.
type FullHeads = (Option<[usize; 2]>, Option<Vec<usize>>);

fn full_heads(config: &Json, keys_are_values: bool) -> Result<FullHeads> {
    let heads = |own: &Json| Dimensions::read(own).map(|own| [own.kv_heads, own.head_size]);
    let Some(overrides) = config.child(OVERRIDES)? else {
        let renamed = [
            ("global_head_dim", "head_dim"),
            ("num_global_key_value_heads", "num_key_value_heads"),
        ];
        let own = config.replaced(&renamed[..1 + usize::from(keys_are_values)]);
        return Ok((Some(heads(&own)?), None));
    };
    let (mut found, mut layers) = (None, Vec::new());
    for key in overrides.keys() {
        let own = overrides.child(key)?.ok_or_else(|| overrides.missing(key))?;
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
    Ok((found, found.map(|_| layers)))
}
