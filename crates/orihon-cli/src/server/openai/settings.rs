//! The fields that both kinds of completion share.

use super::reply::Delivery;
use crate::server::constraints::Strictness;
use crate::server::fields::Fields;
use crate::server::sampling::Sampling;
use crate::server::{Failure, Result, constraints, unsupported};

pub struct Settings {
    pub choices: usize,
    pub delivery: Delivery,
    pub tokens_as_ids: bool,
    pub sampling: Sampling,
}

impl Settings {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        fields.skip(unsupported::OPENAI_BOOKKEEPING);
        let choices = fields.optional("n")?.unwrap_or(1);
        if fields.optional::<usize>("best_of")?.is_some_and(|best_of| best_of != choices) {
            let failure = Failure::invalid("best_of", "is not supported, unless it equals n");
            return Err(failure.with_code("unsupported_parameter"));
        }
        let format = constraints::format(fields.take("response_format"), Strictness::Lenient)?;
        Ok(Self {
            choices,
            delivery: delivery(fields)?,
            tokens_as_ids: fields.flag("return_tokens_as_token_ids")?,
            sampling: Sampling::read(fields, format)?,
        })
    }
}

fn delivery(fields: &mut Fields) -> Result<Delivery> {
    let mut with_usage = false;
    if let Some(options) = fields.take("stream_options") {
        let mut options = options.object()?;
        with_usage = options.flag("include_usage")?;
        options.finish();
    }
    Ok(if fields.flag("stream")? { Delivery::Streamed { with_usage } } else { Delivery::Whole })
}
