//! Turns a checkpoint's config and tensors into a program. It knows no backend.
//!
//! A family is one file in `families` that reads its config into a [`Blueprint`].

mod assembly;
mod attention;
mod decoder;
mod dimensions;
mod ends;
mod families;
mod feed_forward;
mod full_heads;
mod kinds;
mod latent;
mod layer_inputs;
mod layout;
mod mixture;
mod quantise;
mod rope;

#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::checkpoint::{Checkpoint, Json, Scheme, Sentences};
use crate::ops::Program;
use crate::{Error, Result};
use assembly::Assembly;
use families::FAMILIES;
pub use quantise::quantise;

/// A model, ready for a backend to compile.
#[derive(Debug)]
pub struct Architecture {
    pub family: &'static str,
    pub layers: usize,
    /// The most positions that the model is made for.
    pub context: usize,
    /// A prompt of more tokens than this takes LongRoPE's other frequencies.
    pub short_prompt: Option<usize>,
    pub program: Program,
    /// If the program ends in a pool, what is done before and after it.
    pub sentences: Sentences,
    /// Whether it is a cross-encoder.
    pub scores_pairs: bool,
}

struct Family {
    /// Its `model_type`.
    name: &'static str,
    /// What `architectures` may name.
    classes: &'static [&'static str],
    read: fn(&Json) -> Result<Blueprint>,
}

/// All that a config says of a model. The fields are as in [`Architecture`].
struct Blueprint {
    layers: usize,
    context: usize,
    short_prompt: Option<usize>,
    recipe: Recipe,
}

/// Takes the tensors, in the shapes that the config implies, and lists the ops.
type Recipe = Box<dyn FnOnce(&mut Assembly) -> Result<()>>;

/// The whole config is checked before any weights are downloaded or read.
pub fn build(checkpoint: &Checkpoint) -> Result<Architecture> {
    build_for(checkpoint, None)
}

/// Only a slice of the `wanted` layers may be run, if there are any: all else is a mere outline.
pub fn build_for(checkpoint: &Checkpoint, wanted: Option<Range<usize>>) -> Result<Architecture> {
    let outer = checkpoint.config();
    let scheme = Scheme::read(outer)?;
    let inner = layout::language_model(outer)?;
    let config = inner.as_ref().unwrap_or(outer);
    let family = family_of(config)?;
    let Blueprint { layers, context, short_prompt, recipe } = (family.read)(config)?;
    if config.has("auto_map") {
        let (place, name) = (config.place("auto_map"), family.name);
        tracing::warn!("{place} names code that is not run; loading a plain {name} model");
    }
    let sentences = checkpoint.sentences()?;
    let context = sentences.longest.unwrap_or(context).min(context);
    let mut assembly = Assembly::new(checkpoint.weights()?, scheme, sentences);
    let wanted = wanted.unwrap_or(0..layers);
    assembly.wanted = (0..layers).map(|layer| wanted.contains(&layer)).collect();
    if inner.is_some() {
        assembly.spare.extend(layout::other_senses());
    }
    recipe(&mut assembly)?;
    let (sentences, scores_pairs) =
        (std::mem::take(&mut assembly.sentences), assembly.scores_pairs);
    let program = assembly.finish()?;
    if let Some((width, place)) =
        sentences.width.as_ref().filter(|own| own.0 != program.hidden_size)
    {
        let hidden = program.hidden_size;
        return Err(Error::checkpoint(format!(
            "{place} is {width}, but the hidden size is {hidden}"
        )));
    }
    Ok(Architecture {
        family: family.name,
        layers,
        context,
        short_prompt,
        program,
        sentences,
        scores_pairs,
    })
}

fn family_of(config: &Json) -> Result<&'static Family> {
    let supported = FAMILIES.map(|family| family.name).join(", ");
    let code = if config.has("auto_map") { ", and the code in auto_map is never run" } else { "" };
    let unsupported = |key, name: &str| {
        let problem = format!("is {name}, which is not supported{code}");
        config.fault(key, format!("{problem}; the families supported are {supported}"))
    };
    let by_type = config.get::<String>("model_type")?.map(|name| {
        let family = FAMILIES.iter().find(|family| family.name == name);
        family.ok_or_else(|| unsupported("model_type", &name))
    });
    // A classifier has the model_type of the model that it was made from.
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    let by_class = classes.first().map(|class| {
        let family = FAMILIES
            .iter()
            .find(|family| family.classes.iter().any(|own| own.eq_ignore_ascii_case(class)));
        family.ok_or_else(|| unsupported("architectures", class))
    });
    by_type.transpose()?.or(by_class.transpose()?).ok_or_else(|| config.missing("model_type"))
}
