//! The sizes and settings that the GPU's kernels take.

use super::design::Setting;
use super::{Cuda, experts, recur};
use crate::backend::support::{Support, refusal};
use crate::ops::{CacheGroup, Element, Form, Op, Program};
use crate::{Error, Result};

const MAX_HEAD_SIZE: usize = 256;
/// Attention also takes this size, but none between the two.
const WIDE_HEAD_SIZE: usize = 512;
const MAX_LATENT_SIZE: usize = 576;

pub fn check(program: &Program, setting: Setting, kv_type: Option<Element>) -> Result<()> {
    if program.is_encoder() && kv_type == Some(Element::Fp8) {
        let cause = "an encoder keeps no cache, and on a GPU it cannot attend in fp8";
        return Err(Error::invalid(format!("{cause}; leave the cache's type as it is")));
    }
    if setting.deterministic && !setting.target.on_hopper {
        return Err(refusal("of the GPUs, only Hopper (H100, H200) gives deterministic results"));
    }
    Cuda::check(program)
}

impl Support for Cuda {
    const PLACE: &str = "a GPU";
    const MULTIPLE: usize = 8;

    fn group_fault(group: &CacheGroup) -> Option<String> {
        let (name, most) = match group.form {
            Form::Keys | Form::Scratch if group.head_size == WIDE_HEAD_SIZE => return None,
            Form::Keys | Form::Scratch => ("the head size", MAX_HEAD_SIZE),
            Form::Latent { value_size } if value_size > WIDE_HEAD_SIZE => {
                ("a latent", WIDE_HEAD_SIZE)
            }
            Form::Latent { .. } => ("a latent key", MAX_LATENT_SIZE),
            Form::State { .. } => ("a recurrent head's size", recur::MAX_HEAD_SIZE),
        };
        [group.value_size(), group.head_size]
            .into_iter()
            .find_map(|size| Self::size_fault(name, size, most))
    }

    fn op_fault(op: &Op) -> Option<String> {
        match op {
            Op::Linear(op) if op.is_router() && op.input_order.is_some() => {
                let name = &op.weights[0].name;
                Some(format!("a router cannot reorder its inputs (g_idx), as {name} does"))
            }
            Op::Linear(op) if !op.is_router() => Self::row_fault(
                op.output_width(),
                &format!("the product with {}", op.weights[0].name),
            ),
            Op::PerHead(op) => Self::row_fault(
                op.weights[0].rows,
                &format!("the product with {}", op.weights[0].name),
            ),
            Op::Normalise(op) => Self::row_fault(op.norm.weight.len(), "a norm"),
            Op::Experts(op) if op.routing.chosen > experts::MAX_CHOSEN => {
                let (most, chosen) = (experts::MAX_CHOSEN, op.routing.chosen);
                Some(format!("a token takes at most {most} experts, not {chosen}"))
            }
            _ => None,
        }
    }
}
