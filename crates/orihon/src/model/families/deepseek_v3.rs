//! DeepSeek-V3 and R1: latent attention, and experts in groups beside a shared one.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::decoder::{Decoder, Style};
use crate::model::dimensions::MAX_LAYERS;
use crate::model::feed_forward::GATED;
use crate::model::latent::Latent;
use crate::model::mixture::{self, Mixture};
use crate::model::{Blueprint, Family};

pub const FAMILY: Family =
    Family { name: "deepseek_v3", classes: &["DeepseekV3ForCausalLM"], read };

fn read(config: &Json) -> Result<Blueprint> {
    let config = &config.or(json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1,
    }));
    for (key, only) in [
        ("scoring_func", json!("sigmoid")),
        ("topk_method", json!("noaux_tc")),
        ("moe_layer_freq", json!(1)),
    ] {
        config.only(key, only)?;
    }
    let mut decoder =
        Decoder::read(&config.replaced(&[("qk_rope_head_dim", "head_dim")]), &Style::LLAMA)?;
    decoder.read_attention_bias(config)?;
    let latent = Latent::read(config, &mut decoder)?;
    let mixture = read_mixture(config, &decoder)?;
    let shared = mixture.inner * config.count("n_shared_experts", mixture.count())?.unwrap_or(0);
    let dense = config.count("first_k_dense_replace", MAX_LAYERS)?.unwrap_or(0);
    let drafting = config.count("num_nextn_predict_layers", MAX_LAYERS)?.unwrap_or(0);
    Ok(decoder.with_layers(move |a, decoder, layer| {
        if layer.index == 0 {
            let drafts = (decoder.layers.len()..).take(drafting);
            a.spare.extend(drafts.map(|index| format!("model.layers.{index}.")));
        }
        latent.add(a, &layer.attention)?;
        if layer.index < dense {
            return decoder.usual_mlp(a);
        }
        let (router, mut op) = mixture.usual(a, "mlp", GATED)?;
        op.routing.corrections =
            Some(a.vector("mlp.gate.e_score_correction_bias", mixture.count())?);
        if shared > 0 {
            op.shared = Some(mixture.shared(a, "mlp.shared_experts", shared)?);
        }
        mixture::add(a, router, op)
    }))
}

fn read_mixture(config: &Json, decoder: &Decoder) -> Result<Mixture> {
    let keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let mut mixture = Mixture::read(config, keys, decoder.activation)?;
    let (count, routing) = (mixture.count(), &mut mixture.routing);
    let groups = config.size("n_group", count)?.unwrap_or(1);
    let kept = config.size("topk_group", groups)?.unwrap_or(groups);
    if !count.is_multiple_of(groups) || count < 2 * groups || count / groups * kept < routing.chosen
    {
        let problem = "must divide the experts into groups of two or more, which leave enough";
        return Err(config.fault("n_group", problem));
    }
    (routing.sigmoid, routing.groups) = (true, [groups, kept]);
    routing.renormalises = config.get("norm_topk_prob")?.unwrap_or(true);
    routing.scales.fill(config.positive("routed_scaling_factor")?.unwrap_or(2.5) as f32);
    Ok(mixture)
}
