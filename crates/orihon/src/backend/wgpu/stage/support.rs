//! The sizes that the shaders take.

use super::experts::MAX_EXPERTS;
use crate::ops::{CacheGroup, Form, Op, Program};
use crate::{Error, Result};

const MAX_KEY_SIZE: usize = 576;
const MAX_VALUE_SIZE: usize = 512;
const MAX_RECURRENT_SIZE: usize = 256;

pub fn check(program: &Program) -> Result<()> {
    let matrices = program.matrices().map(|matrix| quads(matrix.columns, &matrix.name));
    let (groups, ops) = (program.groups.iter().map(group_fault), program.ops.iter().map(op_fault));
    match matrices.chain(groups).chain(ops).flatten().next() {
        Some(cause) => {
            Err(Error::invalid(format!("on wgpu {cause}; use the device `cpu` instead")))
        }
        None => Ok(()),
    }
}

fn quads(width: usize, owner: &str) -> Option<String> {
    (!width.is_multiple_of(4))
        .then(|| format!("rows are multiples of 4, and those of {owner} have {width}"))
}

fn group_fault(group: &CacheGroup) -> Option<String> {
    let most = match group.form {
        Form::State { .. } => [MAX_RECURRENT_SIZE; 2],
        _ => [MAX_KEY_SIZE, MAX_VALUE_SIZE],
    };
    let mut sizes = [group.head_size, group.value_size()].into_iter().zip(most);
    let (size, most) = sizes.find(|(size, most)| size % 4 != 0 || size > most)?;
    Some(format!("a head's size is a multiple of 4 up to {most}, not {size}"))
}

fn op_fault(op: &Op) -> Option<String> {
    match op {
        Op::Experts(op) if op.routed.len() > MAX_EXPERTS => {
            Some(format!("a layer has at most {MAX_EXPERTS} experts, not {}", op.routed.len()))
        }
        Op::PerHead(op) => quads(op.input_size(), &format!("the input of {}", op.weights[0].name)),
        _ => None,
    }
}
