//! GPT-2: learnt positions, layer norms, and matrices that are stored transposed.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::{Assembly, Norms, Stack};
use crate::model::attention::{self, Attention};
use crate::model::dimensions::{Dimensions, MAX_CONTEXT};
use crate::model::{Blueprint, Family, ends, feed_forward};
use crate::ops::{Activation, Buffer, Embed, Epilogue, Lookup, Op};

pub const FAMILY: Family = Family { name: "gpt2", classes: &["GPT2LMHeadModel"], read };

fn read(config: &Json) -> Result<Blueprint> {
    config.only("add_cross_attention", json!(false))?;
    let dimensions = Dimensions::read_fourfold(&config.aliased(&[
        ("n_embd", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("n_head", "num_attention_heads"),
        ("n_inner", "intermediate_size"),
    ]))?;
    let Dimensions { layers, hidden, inner, vocabulary, .. } = dimensions;
    let context = config.size("n_positions", MAX_CONTEXT)?.unwrap_or(1024);
    let norms = Norms::Layer(config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32);
    let activation = feed_forward::activation(config, "activation_function", Activation::TanhGelu)?;
    let tied = config.get("tie_word_embeddings")?.unwrap_or(true);
    let mut attention = Attention::new(&dimensions);
    if config.get("scale_attn_weights")? == Some(false) {
        attention.scale = 1.0;
    }
    let scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx")?;
    let recipe = move |a: &mut Assembly| {
        a.begin(hidden, norms, &["transformer.", ""], "ln_f.weight");
        // Older files hold the causal mask.
        a.spare.extend([".attn.bias", ".attn.masked_bias"].map(String::from));
        let [table, head] = ends::table_and_head(a, "wte", vocabulary, tied)?;
        let positions = a.tensor("wpe.weight", &[context, hidden])?;
        a.push(Op::Embed(Embed::new(table, Lookup::Token)));
        a.push(Op::Embed(Embed::new(positions, Lookup::Position)));
        for index in 0..layers {
            a.enter_layer("h");
            let (input, (store, mut attend)) = (a.normed("ln_1")?, attention.core(a)?);
            attend.scale /= if scales_by_depth { (index + 1) as f32 } else { 1.0 };
            let stacks = [
                turned(a, "attn.c_attn", [hidden, 3 * hidden])?,
                turned(a, "attn.c_proj", [hidden; 2])?,
            ];
            attention::between(a, input, stacks, (store, attend), Buffer::Hidden)?;
            let input = a.normed("ln_2")?;
            let stacks = [
                turned(a, "mlp.c_fc", [hidden, inner])?,
                turned(a, "mlp.c_proj", [inner, hidden])?,
            ];
            feed_forward::add(a, input, stacks, Epilogue::Activate(activation), Buffer::Hidden)?;
        }
        ends::finish(a, "ln_f", head, None)
    };
    Ok(Blueprint { layers, context, short_prompt: None, recipe: Box::new(recipe) })
}

fn turned(a: &mut Assembly, module: &str, [inputs, outputs]: [usize; 2]) -> Result<Stack> {
    let weights = vec![a.tensor(&format!("{module}.weight"), &[inputs, outputs])?.transposed()];
    Ok(Stack { weights, bias: Some(a.vector(&format!("{module}.bias"), outputs)?) })
}
