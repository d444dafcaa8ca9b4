//! How a row of logits becomes a token. Every backend follows this definition.

use serde::{Deserialize, Serialize};

use super::Mask;

/// The most alternatives that one position can list.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// What to do with one position's logits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    pub selection: Selection,
    /// Report the token's logprob, and this many of the likeliest tokens. Logprobs are those of the
    /// model's own logits, before any bias, penalty or temperature.
    pub logprobs: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    /// The token is known, as when a prompt is scored.
    Given(u32),
    Draw(Draw),
}

/// One random choice of a token.
///
/// 1. Each adjusted token's logit gets its bias. If the token was seen, a positive logit is then
///    divided by `repetition_penalty` and a negative one multiplied. If it was generated, it loses
///    `presence_penalty + frequency_penalty * generated`. When the entry's input is
///    [`Input::Sampled`](super::Input::Sampled), that token counts as generated once more.
///    A token that the mask leaves out gets minus infinity.
/// 2. At temperature 0 the highest logit wins, and the lowest id among equals.
/// 3. Otherwise a token weighs `exp((logit - highest) / temperature) * 2³¹`, rounded down. Whole
///    numbers sum to the same total in any order.
/// 4. `top_k` keeps the k heaviest. Of those, `top_p` keeps the fewest heaviest that reach that
///    share of their weight. `min_p` drops those under that share of the heaviest. Tokens of equal
///    weight stay or go together.
/// 5. Going by id, the first token at which the running weight exceeds
///    `(total * uniform) >> 32` wins.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    pub sampling: Sampling,
    pub uniform: u32,
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    pub mask: Option<Mask>,
}

/// The settings of a [`Draw`]. The default leaves the model's distribution as it is.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
}

/// What sets one token apart in a [`Draw`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub token: u32,
    pub bias: f32,
    /// How often the answer holds it so far.
    pub generated: u32,
    /// Whether the prompt or the answer holds it.
    pub seen: bool,
}

impl Adjustment {
    /// As the GPUs' samplers read it.
    pub fn words(&self) -> [u32; 4] {
        [self.token, self.bias.to_bits(), self.generated, self.seen.into()]
    }
}

/// The result of a [`Pick`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Picked {
    pub token: u32,
    pub logprob: Option<f32>,
    /// Likeliest first, and the lowest id first among equals.
    pub top: Vec<(u32, f32)>,
}

impl Pick {
    pub fn mask(&self) -> Option<&Mask> {
        match &self.selection {
            Selection::Draw(draw) => draw.mask.as_ref(),
            Selection::Given(_) => None,
        }
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
        }
    }
}

impl Sampling {
    /// Whether it is within the ranges that a request may have.
    pub fn is_valid(&self) -> bool {
        (0.0..=100.0).contains(&self.temperature)
            && (0.01..=100.0).contains(&self.repetition_penalty)
            && [self.top_p, self.min_p].iter().all(|share| (0.0..=1.0).contains(share))
            && [self.frequency_penalty, self.presence_penalty]
                .iter()
                .all(|penalty| penalty.abs() <= 2.0)
    }

    /// Whether a draw depends on which tokens came before.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
    }
}
