//! Rotary embeddings, with the scalings that stretch them over a longer context.

use std::f64::consts::TAU;

use super::dimensions::MAX_CONTEXT;
use super::kinds::Kind;
use crate::Result;
use crate::checkpoint::{Json, ROPE_DIVISORS};
use crate::ops::Rope;

const THETA: &str = "rope_theta";
/// Gemma 3's base for sliding layers, which the scaling of the others does not touch.
const LOCAL_THETA: &str = "rope_local_base_freq";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";
/// The sections of images' positions are among them, since text has one position in all.
const COMMON_KEYS: [&str; 7] =
    ["rope_type", "type", THETA, PARTIAL, ORIGINAL_CONTEXT, "mrope_section", "mrope_interleaved"];
const LONG_KEYS: [&str; 4] = ["factor", "attention_factor", "short_factor", "long_factor"];
const LLAMA3_KEYS: [&str; 3] = ["factor", "low_freq_factor", "high_freq_factor"];
const YARN_KEYS: [&str; 7] = [
    "factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
];

/// The embedding before any scaling.
#[derive(Clone, Copy)]
pub struct Unscaled {
    pub head_size: usize,
    pub theta: f64,
    pub context: usize,
}

/// What a family makes of `partial_rotary_factor`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rotation {
    /// It has to be 1.
    Whole,
    /// It is the share of a head that turns.
    Partial,
    /// The same, and the scaling may be LongRoPE.
    Long,
    /// In the scaling of this name, it is the share of the pairs that turn.
    Proportional,
}

pub struct Scaled {
    pub rope: Rope,
    /// How far it reaches.
    pub context: usize,
    /// The longest prompt that takes LongRoPE's short factors.
    pub short_prompt: Option<usize>,
}

/// The embedding of one kind of layer. The config's own base replaces `plain.theta`.
pub fn read(config: &Json, kind: Kind, mut plain: Unscaled, rotation: Rotation) -> Result<Scaled> {
    // `rope_scaling` is the older name, and wins: model cards tell users to add it by hand.
    let scaling = parameters(config, "rope_scaling", kind)?;
    let newer = parameters(config, "rope_parameters", kind)?;
    let own_theta =
        if kind == Kind::Sliding && config.has(LOCAL_THETA) { LOCAL_THETA } else { THETA };
    let mut share = 1.0;
    for (place, key) in
        [(Some(config), own_theta), (newer.as_ref(), THETA), (scaling.as_ref(), THETA)]
    {
        let Some(place) = place else { continue };
        plain.theta = place.number(key, "above 1", |theta| theta > 1.0)?.unwrap_or(plain.theta);
        let turns_some = |share: f64| share <= 1.0 && share * plain.head_size as f64 >= 2.0;
        let own = match rotation {
            Rotation::Whole => place.number(PARTIAL, "1 in this family", |share| share == 1.0)?,
            _ => place.number(PARTIAL, "at most 1, and leave a pair to turn", turns_some)?,
        };
        share = own.unwrap_or(share);
    }
    let turned = (plain.head_size as f64 * share) as usize;
    if rotation != Rotation::Proportional {
        if !turned.is_multiple_of(2) {
            return Err(config.fault(PARTIAL, format!("leaves {turned} values to turn in pairs")));
        }
        plain.head_size = turned;
    }
    let mut scaled = match scaling.or(newer) {
        Some(scaling) => scaled(config, &scaling, plain, (rotation, turned / 2))?,
        None => Scaled { rope: plain.rope(), context: plain.context, short_prompt: None },
    };
    if config.has(ROPE_DIVISORS) && own_theta == THETA {
        scaled.rope.frequencies = divided(config, ROPE_DIVISORS, &scaled.rope)?;
    }
    Ok(scaled)
}

fn divided(place: &Json, key: &str, rope: &Rope) -> Result<Vec<f32>> {
    let divisors = place.required::<Vec<f32>>(key)?;
    let pairs = rope.frequencies.len();
    if divisors.len() != pairs || !divisors.iter().all(|d| d.is_normal() && *d > 0.0) {
        return Err(place.fault(key, format!("must be {pairs} numbers above 0")));
    }
    Ok(rope.frequencies.iter().zip(divisors).map(|(frequency, by)| frequency / by).collect())
}

fn scaled(
    config: &Json,
    scaling: &Json,
    plain: Unscaled,
    (rotation, turned_pairs): (Rotation, usize),
) -> Result<Scaled> {
    let original = config.size(ORIGINAL_CONTEXT, MAX_CONTEXT)?;
    let original =
        original.or(scaling.size(ORIGINAL_CONTEXT, MAX_CONTEXT)?).unwrap_or(plain.context);
    let (mut context, mut short_prompt) = (plain.context, None);
    let kind_key =
        if scaling.has("type") && !scaling.has("rope_type") { "type" } else { "rope_type" };
    let (rope, keys): (_, &[&str]) = match scaling.get::<String>(kind_key)?.as_deref() {
        None if scaling.has("factor") => return Err(scaling.missing(kind_key)),
        None | Some("default") => (plain.rope(), &[]),
        // Early releases of Phi-3 have the other names.
        Some("longrope" | "su" | "yarn") if rotation == Rotation::Long => {
            short_prompt = Some(original);
            (long(scaling, plain, original as f64)?, &LONG_KEYS)
        }
        Some("proportional") if rotation == Rotation::Proportional => {
            let factor = if scaling.has("factor") { factor(scaling)? } else { 1.0 };
            let mut rope = plain.slowed(factor, |_, _| 1.0);
            rope.frequencies[turned_pairs..].fill(0.0);
            (rope, &["factor"])
        }
        Some("linear") => (plain.slowed(factor(scaling)?, |_, _| 1.0), &["factor"]),
        Some("llama3") => (llama3(scaling, plain, original as f64)?, &LLAMA3_KEYS),
        Some("yarn") => {
            let rope;
            (rope, context) = yarn(scaling, plain, original as f64)?;
            (rope, &YARN_KEYS)
        }
        Some(other) => {
            return Err(
                scaling.fault(kind_key, format!("is {other}, which this family does not support"))
            );
        }
    };
    for key in scaling.keys().filter(|key| !keys.contains(key) && !COMMON_KEYS.contains(key)) {
        tracing::warn!("{} has no effect, here or in transformers", scaling.place(key));
    }
    Ok(Scaled { rope, context, short_prompt })
}

/// The object under `key`, or its part for this kind of layer if it has such parts.
fn parameters(config: &Json, key: &str, kind: Kind) -> Result<Option<Json>> {
    match config.child(key)? {
        Some(parts) if parts.has(Kind::Full.name()) || parts.has(Kind::Sliding.name()) => {
            parts.required_child(kind.name()).map(Some)
        }
        _ if kind == Kind::Sliding && config.has(LOCAL_THETA) => Ok(None),
        whole => Ok(whole.filter(|whole| whole.keys().next().is_some())),
    }
}

fn factor(scaling: &Json) -> Result<f64> {
    let factor = scaling.number("factor", "1 or more", |factor| factor >= 1.0)?;
    factor.ok_or_else(|| scaling.missing("factor"))
}

impl Unscaled {
    fn rope(self) -> Rope {
        self.slowed(1.0, |_, _| 0.0)
    }

    /// Divides by `factor` the share of each frequency that `share(pair, frequency)` gives.
    fn slowed(self, factor: f64, share: impl Fn(f64, f64) -> f64) -> Rope {
        let frequencies = (0..self.head_size / 2).map(|pair| {
            // Rounded where transformers rounds: one bit shows at a position in the thousands.
            let exponent = (2 * pair) as f32 / self.head_size as f32;
            let frequency = f64::from(1.0 / self.theta.powf(exponent.into()) as f32);
            let share = share(pair as f64, frequency).clamp(0.0, 1.0);
            (frequency * (1.0 - share) + frequency / factor * share) as f32
        });
        Rope { frequencies: frequencies.collect(), long_frequencies: None, magnitude: 1.0 }
    }
}

/// Slows the pairs that turn few times in the original context, and keeps those that turn often.
fn llama3(scaling: &Json, plain: Unscaled, original: f64) -> Result<Rope> {
    let required = |key| scaling.positive(key)?.ok_or_else(|| scaling.missing(key));
    let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
    if high <= low {
        return Err(scaling.fault("high_freq_factor", "must be above low_freq_factor"));
    }
    let turns = |frequency: f64| original * frequency / TAU;
    Ok(plain.slowed(factor(scaling)?, |_, frequency| (high - turns(frequency)) / (high - low)))
}

/// Like llama3, but blends by the pair's index, and sharpens attention to make up for the stretch.
fn yarn(scaling: &Json, plain: Unscaled, original: f64) -> Result<(Rope, usize)> {
    let implied = plain.context as f64 / original;
    let factor = if scaling.is_null("factor") { implied } else { factor(scaling)? };
    // transformers reads zero as unset.
    let optional = |key| {
        let number = scaling.number(key, "from 0 to 1e6", |n| (0.0..=1e6).contains(&n));
        number.map(|number| number.filter(|&number| number as f32 != 0.0))
    };
    let pair_that_turns = |turns: f64| {
        plain.head_size as f64 * (original / (turns * TAU)).ln() / (2.0 * plain.theta.ln())
    };
    let mut first = pair_that_turns(optional("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(optional("beta_slow")?.unwrap_or(1.0));
    if scaling.get("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    (first, last) = (first.max(0.0), last.min(plain.head_size as f64 - 1.0));
    let span = if first == last { 0.001 } else { last - first };

    let gain = |weight| gain(factor, weight);
    let (weight, all) = optional("mscale")?.zip(optional("mscale_all_dim")?).unwrap_or((1.0, 0.0));
    let magnitude = scaling.positive("attention_factor")?.unwrap_or(gain(weight) / gain(all));
    let rope = plain.slowed(factor, |pair, _| (pair - first) / span);
    // Qwen's instructions add the scaling and leave max_position_embeddings as it was.
    let context = ((original * factor).round() as usize).clamp(plain.context, MAX_CONTEXT);
    Ok((Rope { magnitude: magnitude as f32, ..rope }, context))
}

fn gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.ln().max(0.0)
}

/// What DeepSeek's YaRN multiplies whole queries and keys by, and not only the part that turns.
pub fn gain_of_all_dimensions(config: &Json) -> Result<f64> {
    let scaling = parameters(config, "rope_scaling", Kind::Full)?;
    let Some(scaling) = scaling.or(parameters(config, "rope_parameters", Kind::Full)?) else {
        return Ok(1.0);
    };
    match scaling.number("mscale_all_dim", "from 0 to 1e6", |n| (0.0..=1e6).contains(&n))? {
        Some(weight) if weight > 0.0 => Ok(gain(factor(&scaling)?, weight)),
        _ => Ok(1.0),
    }
}

/// LongRoPE has a divisor for each pair in short prompts, and another in long ones.
fn long(scaling: &Json, plain: Unscaled, original: f64) -> Result<Rope> {
    let unscaled = plain.rope();
    let factor = scaling.positive("factor")?.unwrap_or(plain.context as f64 / original);
    let implied =
        if factor > 1.0 { (1.0 + factor.ln() / original.max(2.0).ln()).sqrt() } else { 1.0 };
    Ok(Rope {
        frequencies: divided(scaling, "short_factor", &unscaled)?,
        long_frequencies: Some(divided(scaling, "long_factor", &unscaled)?),
        magnitude: scaling.positive("attention_factor")?.unwrap_or(implied) as f32,
    })
}
