//! The fields that decide how tokens are drawn. Every API takes those of the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use orihon::{Constraint, Request};
use serde_json::Number;

use super::fields::{Field, Fields};
use super::unsupported;
use super::{Result, constraints};

/// The library checks the ranges of the values that it is given.
pub struct Sampling {
    constraint: Option<Constraint>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    frequency_penalty: f32,
    presence_penalty: f32,
    logit_bias: Arc<[(u32, f32)]>,
    seed: Option<u64>,
    stop: Vec<String>,
    ignore_eos: bool,
    cache_salt: String,
}

impl Sampling {
    /// `native` is the constraint that the API's own field gave.
    pub fn read(fields: &mut Fields, native: Option<Constraint>) -> Result<Self> {
        fields.refuse(unsupported::GENERATION)?;
        Ok(Self {
            constraint: constraints::read(fields, native)?,
            temperature: fields.optional("temperature")?,
            top_k: fields.take("top_k").map(top_k).transpose()?,
            top_p: fields.optional("top_p")?,
            min_p: fields.optional("min_p")?,
            repetition_penalty: fields.optional("repetition_penalty")?,
            frequency_penalty: fields.optional("frequency_penalty")?.unwrap_or_default(),
            presence_penalty: fields.optional("presence_penalty")?.unwrap_or_default(),
            logit_bias: fields
                .optional::<BTreeMap<_, _>>("logit_bias")?
                .into_iter()
                .flatten()
                .collect(),
            seed: fields.take("seed").map(seed).transpose()?,
            stop: fields
                .take("stop_sequences")
                .or_else(|| fields.take("stop"))
                .map(stop)
                .transpose()?
                .unwrap_or_default(),
            ignore_eos: fields.flag("ignore_eos")?,
            cache_salt: fields.optional("cache_salt")?.unwrap_or_default(),
        })
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    pub fn apply(&self, request: Request) -> Request {
        let request = self.constraint.clone().into_iter().fold(request, Request::constraint);
        let request = self.temperature.into_iter().fold(request, Request::temperature);
        let request = self.top_k.into_iter().fold(request, Request::top_k);
        let request = self.top_p.into_iter().fold(request, Request::top_p);
        let request = self.min_p.into_iter().fold(request, Request::min_p);
        let request =
            self.repetition_penalty.into_iter().fold(request, Request::repetition_penalty);
        let request = self.seed.into_iter().fold(request, Request::seed);
        request
            .frequency_penalty(self.frequency_penalty)
            .presence_penalty(self.presence_penalty)
            .logit_bias(self.logit_bias.clone())
            .stop(&self.stop)
            .ignore_eos(self.ignore_eos)
            .cache_salt(&self.cache_salt)
    }
}

fn top_k(field: Field) -> Result<u32> {
    match field.parse::<i64>()? {
        ..-1 => Err(field.invalid("must be positive, or -1 or 0 for all tokens")),
        count => Ok(count.clamp(0, u32::MAX.into()) as u32),
    }
}

fn seed(field: Field) -> Result<u64> {
    let number: Number = field.parse()?;
    let bits = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    bits.ok_or_else(|| field.invalid("must be an integer of at most 64 bits"))
}

fn stop(field: Field) -> Result<Vec<String>> {
    if field.is_string() { Ok(vec![field.parse()?]) } else { field.parse() }
}
