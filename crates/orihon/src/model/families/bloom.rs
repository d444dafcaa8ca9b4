//! BLOOM: ALiBi, layer norms, and a norm on the embedding.

use serde_json::json;

use crate::Result;
use crate::checkpoint::Json;
use crate::model::assembly::{Assembly, Norms};
use crate::model::attention::{self, Attention};
use crate::model::dimensions::{Dimensions, MAX_CONTEXT};
use crate::model::{Blueprint, Family, ends, feed_forward};
use crate::ops::Buffer::Hidden;
use crate::ops::{Activation, Embed, Epilogue, Lookup, Op};

pub const FAMILY: Family =
    Family { name: "bloom", classes: &["BloomForCausalLM", "BloomModel"], read };

fn read(config: &Json) -> Result<Blueprint> {
    config.only("apply_residual_connection_post_layernorm", json!(false))?;
    let dimensions = Dimensions::read_fourfold(&config.aliased(&[
        ("n_embed", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("n_head", "num_attention_heads"),
    ]))?;
    let Dimensions { layers, hidden, inner, vocabulary, query_heads, head_size, .. } = dimensions;
    // ALiBi has no last position, so this is the length that it was trained on.
    let context = config.size("seq_length", MAX_CONTEXT)?.unwrap_or(2048);
    let norms = Norms::Layer(config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32);
    let (tied, attention) =
        (config.get("tie_word_embeddings")?.unwrap_or(true), Attention::new(&dimensions));
    let recipe = move |a: &mut Assembly| {
        a.begin(hidden, norms, &["transformer.", ""], "ln_f.weight");
        let [table, head] = ends::table_and_head(a, "word_embeddings", vocabulary, tied)?;
        a.push(Op::Embed(Embed::new(table, Lookup::Token)));
        a.normalise(Hidden, "word_embeddings_layernorm", Hidden)?;
        for _ in 0..layers {
            a.enter_layer("h");
            let (input, (store, mut attend)) = (a.normed("input_layernorm")?, attention.core(a)?);
            attend.slopes = Some(slopes(query_heads));
            // Each head's query is followed by its key and its value.
            let mixed = a.stack(&[("self_attention.query_key_value", 3 * hidden)], hidden, true)?;
            let rows = |part| (0..3 * hidden).filter(|row| row / head_size % 3 == part).collect();
            let back = a.stack(&[("self_attention.dense", hidden)], hidden, true)?;
            let qkv = mixed.split([[0, 1, 2].map::<_, Vec<_>>(rows).concat()]);
            attention::between(a, input, [qkv, back], (store, attend), Hidden)?;
            let input = a.normed("post_attention_layernorm")?;
            let stacks =
                feed_forward::plain(a, ["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"], inner, true)?;
            feed_forward::add(a, input, stacks, Epilogue::Activate(Activation::TanhGelu), Hidden)?;
        }
        ends::finish(a, "ln_f", head, None)
    };
    Ok(Blueprint { layers, context, short_prompt: None, recipe: Box::new(recipe) })
}

/// Heads beyond a power of two take the slopes that lie between those of the others.
fn slopes(heads: usize) -> Vec<f32> {
    let whole = 1 << heads.ilog2();
    let steps = |head: usize| if head < whole { 2 * head + 2 } else { 2 * (head - whole) + 1 };
    (0..heads).map(|head| (-4.0 * steps(head) as f64 / whole as f64).exp2() as f32).collect()
}
