//! The step from which an FP8 cache takes its scales.

use crate::Result;
use crate::ops::{Entry, Input, Keeping, Limits, Output, Step};
use crate::text::Tokenizer;

/// Always the same, so that no request changes another's results. It mixes kinds of text.
const TEXT: &str = "The tide turned at 06:42, and by noon 1,380 crates stood on the quay. \
    \"Who ordered these?\" she asked.\n\n```rust\nfn area(r: f64) -> f64 { 3.14159 * r * r }\n```\n\
    Der Zug nach Zürich fährt später. 今天的天气很好。 Σ(1/n²) = π²/6\n\n{\"id\": 7, \"ok\": true}";

/// For a new stage, whose blocks are free. Nothing remembers what they get.
pub fn step(
    limits: Limits,
    groups: &[Keeping],
    tokenizer: &Tokenizer,
    vocabulary: usize,
) -> Result<Step> {
    let mut tokens = tokenizer.encode(TEXT, true)?;
    tokens.retain(|&token| (token as usize) < vocabulary);
    tokens.resize(tokens.len().clamp(1, limits.context.min(limits.step_rows)), 0);
    let table = |&keeping: &Keeping| match keeping {
        Keeping::State => vec![0; 2],
        _ => Vec::from_iter(0..tokens.len().div_ceil(limits.block_tokens) as u32),
    };
    let blocks = groups.iter().map(table).collect();
    let (input, output) = (Input::Tokens(tokens), Output::Picks(Vec::new()));
    Ok(Step { entries: vec![Entry::new(0, input, blocks, output)] })
}
