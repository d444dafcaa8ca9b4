//! Which layers attend to all positions, which through a window, and which are recurrent.

use super::dimensions::{MAX_CONTEXT, MAX_LAYERS};
use crate::Result;
use crate::checkpoint::Json;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Full,
    Sliding,
    Recurrent,
}

/// A family's layers, where the config has no `layer_types`.
#[derive(Clone, Copy)]
pub enum Pattern {
    /// With a window they all slide, but for the first `max_window_layers`, despite that name.
    Uniform,
    /// Runs of this kind, each ending in a full layer. The field gives their length, or else the
    /// number does.
    Runs(Kind, &'static str, usize),
}

impl Kind {
    /// In a config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
            Self::Recurrent => "linear_attention",
        }
    }
}

/// Each layer's kind, and the window of those that slide.
pub fn read(config: &Json, layers: usize, pattern: Pattern) -> Result<(Vec<Kind>, Option<usize>)> {
    let enabled = config.get("use_sliding_window")?.unwrap_or(true);
    let window = if enabled { config.size("sliding_window", MAX_CONTEXT)? } else { None };
    let other = if let Pattern::Runs(kind, ..) = pattern { kind } else { Kind::Sliding };
    let is_possible = other != Kind::Sliding || window.is_some();
    let Some(names) = config.get::<Vec<String>>("layer_types")? else {
        let (first, run) = match pattern {
            Pattern::Uniform => (config.get("max_window_layers")?.unwrap_or(0), usize::MAX),
            Pattern::Runs(_, key, run) => (0, config.size(key, MAX_LAYERS)?.unwrap_or(run)),
        };
        let is_other =
            |index: usize| is_possible && index >= first && !(index + 1).is_multiple_of(run);
        let kind = |index| if is_other(index) { other } else { Kind::Full };
        return Ok(((0..layers).map(kind).collect(), window));
    };
    let fault = |problem: String| config.fault("layer_types", problem);
    if names.len() != layers {
        return Err(fault(format!("has {} entries for {layers} layers", names.len())));
    }
    let kind = |name: &String| match [Kind::Full, other].into_iter().find(|k| k.name() == name) {
        Some(Kind::Sliding) if !is_possible => {
            Err(fault(format!("has {name}, but sliding_window is unset or off")))
        }
        Some(kind) => Ok(kind),
        None => Err(fault(format!("has {name}, which this family does not support"))),
    };
    Ok((names.iter().map(kind).collect::<Result<_>>()?, window))
}
