//! BERT, RoBERTa and XLM-RoBERTa: encoders with a norm after each sum. With a classifier of one
//! label they are cross-encoders.

use serde_json::json;

use crate::Result;
use crate::checkpoint::{Json, sentence_activation};
use crate::model::assembly::{Assembly, Norms};
use crate::model::attention::{self, Attention};
use crate::model::dimensions::{Dimensions, MAX_HEADS};
use crate::model::{Blueprint, Family, feed_forward};
use crate::ops::Buffer::Hidden;
use crate::ops::{
    Activation, CacheGroup, Embed, Epilogue, Form, Lookup, Op, Pool, Pooling, Readout,
};

pub const BERT: Family = Family {
    name: "bert",
    classes: &["BertModel", "BertForMaskedLM", "BertForSequenceClassification"],
    read: |config| read(config, 0, ["pooler.dense", "classifier"]),
};
pub const ROBERTA: Family = Family {
    name: "roberta",
    classes: &["RobertaModel", "RobertaForMaskedLM", "RobertaForSequenceClassification"],
    read: roberta,
};
pub const XLM_ROBERTA: Family = Family {
    name: "xlm-roberta",
    classes: &["XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRobertaForSequenceClassification"],
    read: roberta,
};

/// A step has buffers for a whole text.
const MAX_POSITIONS: usize = 1 << 15;

/// Its positions count from after the padding's id.
fn roberta(config: &Json) -> Result<Blueprint> {
    let first = config.count("pad_token_id", MAX_POSITIONS)?.unwrap_or(1) + 1;
    read(config, first, ["classifier.dense", "classifier.out_proj"])
}

fn read(config: &Json, first_position: usize, classifier: [&'static str; 2]) -> Result<Blueprint> {
    config.only("position_embedding_type", json!("absolute"))?;
    config.only("is_decoder", json!(false))?;
    config.only("add_cross_attention", json!(false))?;
    let dimensions = Dimensions::read_fourfold(config)?;
    let Dimensions { layers, hidden, inner, vocabulary, .. } = dimensions;
    let positions = config.size("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(512);
    if positions <= first_position {
        return Err(
            config.fault("max_position_embeddings", "leaves no position after the padding's")
        );
    }
    let texts = config.size("type_vocab_size", MAX_HEADS)?.unwrap_or(2);
    let norms = Norms::Layer(config.positive("layer_norm_eps")?.unwrap_or(1e-12) as f32);
    let epilogue =
        Epilogue::Activate(feed_forward::activation(config, "hidden_act", Activation::Gelu)?);
    let (attention, scoring) = (Attention::new(&dimensions), scoring(config)?);
    let recipe = move |a: &mut Assembly| {
        a.begin(hidden, norms, &["", "bert.", "roberta."], "embeddings.word_embeddings.weight");
        a.spare.extend(
            ["cls.", "lm_head.", ".position_ids"]
                .map(String::from)
                .into_iter()
                .chain([a.name("pooler.")]),
        );
        let mut table =
            |name, rows| a.tensor(&format!("embeddings.{name}_embeddings.weight"), &[rows, hidden]);
        let tables = [
            Embed::new(table("word", vocabulary)?, Lookup::Token),
            Embed::new(
                table("position", positions)?.select(first_position..positions),
                Lookup::Position,
            ),
            Embed::new(table("token_type", texts)?, Lookup::Text),
        ];
        a.program.ops.extend(tables.map(Op::Embed));
        a.normalise(Hidden, "embeddings.LayerNorm", Hidden)?;
        let cache = a.cache(CacheGroup { form: Form::Scratch, ..attention.group() });
        for _ in 0..layers {
            a.enter_layer("encoder.layer");
            let parts = ["attention.self.query", "attention.self.key", "attention.self.value"];
            let qkv = a.stack(&parts.map(|name| (name, hidden)), hidden, true)?;
            let back = a.stack(&[("attention.output.dense", hidden)], hidden, true)?;
            attention::between(a, (Hidden, None), [qkv, back], attention.core_on(cache), Hidden)?;
            a.normalise(Hidden, "attention.output.LayerNorm", Hidden)?;
            let stacks =
                feed_forward::plain(a, ["intermediate.dense", "output.dense"], inner, true)?;
            feed_forward::add(a, (Hidden, None), stacks, epilogue, Hidden)?;
            a.normalise(Hidden, "output.LayerNorm", Hidden)?;
        }
        a.leave_layers();
        let pooling = match scoring {
            Some(scoring) => classify(a, classifier, scoring).map(|()| Pooling::First)?,
            None => {
                a.sentences.pooling.as_ref().map_or_else(mean_by_default, |(pooling, _)| *pooling)
            }
        };
        a.push(Op::Pool(Pool { norm: None, pooling }));
        Ok(())
    };
    Ok(Blueprint {
        layers,
        context: positions - first_position,
        short_prompt: None,
        recipe: Box::new(recipe),
    })
}

fn mean_by_default() -> Pooling {
    tracing::warn!("the model does not say how to pool, so a text's vector is its tokens' mean");
    Pooling::Mean
}

/// If it is a cross-encoder, what its logit goes through.
fn scoring(config: &Json) -> Result<Option<Vec<Readout>>> {
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    if !classes.first().is_some_and(|class| class.ends_with("ForSequenceClassification")) {
        return Ok(None);
    }
    let named = config.child("id2label")?.map(|labels| labels.keys().count());
    let labels = named.or(config.size("num_labels", usize::MAX)?).unwrap_or(2);
    if labels != 1 {
        return Err(config.fault(
            "id2label",
            format!("has {labels} labels; only rerankers, with one, are supported"),
        ));
    }
    let newer = config
        .child("sentence_transformers")?
        .map(|own| sentence_activation(&own, "activation_fn"));
    let older = sentence_activation(config, "sbert_ce_default_activation_function")?;
    Ok(Some(newer.transpose()?.flatten().or(older).unwrap_or(vec![Readout::Sigmoid])))
}

fn classify(a: &mut Assembly, [inner, outer]: [&str; 2], scoring: Vec<Readout>) -> Result<()> {
    let (hidden, pooler) = (a.hidden(), format!("{}{inner}", a.body()));
    let inner = if a.weights.stores(&format!("{pooler}.weight")) { &pooler } else { inner };
    let mut dense = |module, rows| -> Result<Readout> {
        let weight = a.weights.matrix(&format!("{module}.weight"), rows, hidden)?.to_f32()?;
        Ok(Readout::Dense { weight, bias: a.weights.vector(&format!("{module}.bias"), rows)? })
    };
    let layers = vec![dense(inner, hidden)?, Readout::Tanh, dense(outer, 1)?];
    let scoring = a.sentences.scoring.take().unwrap_or(scoring);
    (a.sentences.readout, a.scores_pairs) = ([layers, scoring].concat(), true);
    Ok(())
}
