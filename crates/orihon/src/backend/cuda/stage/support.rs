//! What of a program the GPU can run.

use super::Setting;
use crate::ops::{Activation, Buffer, Epilogue, Form, Lookup, Norm, Op, Program};
use crate::{Error, Result};

const MAX_HEAD_SIZE: usize = 256;

pub fn check(program: &Program, setting: Setting) -> Result<()> {
    let refuse =
        |cause: String| Err(Error::invalid(format!("{cause}; use the device `cpu` instead")));
    if setting.deterministic && !setting.target.on_hopper {
        return refuse("of the GPUs, only Hopper (H100, H200) gives deterministic results".into());
    }
    if let Some(feature) = lacking(program) {
        return refuse(format!("this model has {feature}, which the GPU backend lacks"));
    }
    if let Some(matrix) = program.matrices().find(|matrix| matrix.columns % 8 != 0) {
        return refuse(format!(
            "on a GPU rows are multiples of 8, and those of {} have {}",
            matrix.name, matrix.columns
        ));
    }
    let mut sizes = program.groups.iter().map(|group| group.head_size);
    match sizes.find(|size| size % 8 != 0 || *size > MAX_HEAD_SIZE) {
        Some(size) => refuse(format!(
            "on a GPU the head size is a multiple of 8 up to {MAX_HEAD_SIZE}, not {size}"
        )),
        None => Ok(()),
    }
}

/// Something in `program` that has no kernel.
pub fn lacking(program: &Program) -> Option<&'static str> {
    let of_groups = program.groups.iter().find_map(|group| match group.form {
        Form::Keys => None,
        Form::Latent { .. } => Some("latent attention"),
        Form::Scratch => Some("an encoder's attention"),
        Form::State { .. } => Some("recurrent layers"),
    });
    of_groups.or_else(|| program.ops.iter().enumerate().find_map(|op| lacking_in(program, op)))
}

fn lacking_in(program: &Program, (index, op): (usize, &Op)) -> Option<&'static str> {
    let layer_norm = |norm: &Norm| norm.bias.as_ref().map(|_| "layer norms");
    match op {
        Op::Embed(op) => {
            let is_plain = index == 0 && op.by == Lookup::Token && op.scale == 1.0;
            (!is_plain).then_some("scaled or added embeddings")
        }
        Op::Linear(op) => match (op.epilogue, op.output) {
            (_, Buffer::Scores) => Some("experts"),
            (_, Buffer::Branch | Buffer::PerLayer) => Some("norms after its products"),
            (Epilogue::Store | Epilogue::Add | Epilogue::Gate(Activation::Silu), _) => {
                op.norm.as_ref().and_then(layer_norm)
            }
            _ => Some("an activation other than gated SiLU"),
        },
        Op::RopeAndStore(op) => {
            let size = program.groups[op.cache.group].head_size;
            let rope = op.rope.map(|rope| &program.ropes[rope]);
            let is_whole = rope.is_some_and(|rope| {
                2 * rope.frequencies.len() == size && rope.long_frequencies.is_none()
            });
            let is_plain = op.stores && op.value_norm.is_none();
            (!is_whole)
                .then_some("LongRoPE, partial RoPE or none")
                .or((!is_plain).then_some("shared keys or normed values"))
        }
        Op::Attend(op) => {
            let bends = op.softcap.is_some() || op.slopes.is_some() || op.sinks.is_some();
            (bends || op.gated).then_some("attention with a softcap, ALiBi, sinks or a gate")
        }
        Op::Head(head) => {
            head.softcap.map(|_| "a softcap on its logits").or(layer_norm(&head.norm))
        }
        Op::Normalise(_) => Some("norms after its products"),
        Op::Experts(_) => Some("experts"),
        Op::PerHead(_) => Some("latent attention"),
        Op::Recur(_) => Some("recurrent layers"),
        Op::Pool(_) => Some("pooling"),
    }
}
