//! Feed-forward blocks.

use super::assembly::{Assembly, Input, Stack};
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::{Activation, Buffer, Epilogue, Op};

/// The modules of a gated block, as Llama names them.
pub const GATED: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub fn activation(config: &Json, key: &str, default: Activation) -> Result<Activation> {
    match config.get::<String>(key)?.as_deref() {
        None => Ok(default),
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu") => Ok(Activation::Gelu),
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Activation::TanhGelu),
        Some(other) => {
            Err(config.fault(key, format!("is {other}; only SiLU and GELU are supported")))
        }
    }
}

/// The two products of a gated block whose modules are `names` under `module`.
pub fn gated(
    a: &mut Assembly,
    (module, names): (&str, [&str; 3]),
    inner: usize,
    biased: bool,
) -> Result<[Stack; 2]> {
    let ([gate, up, down], hidden) = (names.map(|name| format!("{module}.{name}")), a.hidden());
    let gates = a.stack(&[(&gate, inner), (&up, inner)], hidden, biased)?;
    Ok([gates, a.stack(&[(&down, hidden)], inner, biased)?])
}

/// The two products of a block with no gate, which are those of these modules.
pub fn plain(
    a: &mut Assembly,
    [up, down]: [&str; 2],
    inner: usize,
    biased: bool,
) -> Result<[Stack; 2]> {
    let hidden = a.hidden();
    Ok([a.stack(&[(up, inner)], hidden, biased)?, a.stack(&[(down, hidden)], inner, biased)?])
}

/// Two products, with the `epilogue` between them.
pub fn add(
    a: &mut Assembly,
    input: Input,
    [up, down]: [Stack; 2],
    epilogue: Epilogue,
    output: Buffer,
) -> Result<()> {
    a.push(Op::Linear(a.linear(input, up, epilogue, Buffer::Inner)?));
    a.project((Buffer::Inner, None), down, output)
}
