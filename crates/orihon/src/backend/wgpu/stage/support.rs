//! The sizes that the shaders take.

use super::Wgpu;
use super::experts::MAX_EXPERTS;
use crate::backend::support::Support;
use crate::ops::{CacheGroup, Form, Op};

pub const MAX_KEY_SIZE: usize = 576;
const MAX_VALUE_SIZE: usize = 512;
const MAX_RECURRENT_SIZE: usize = 256;

impl Support for Wgpu {
    const PLACE: &str = "wgpu";
    const MULTIPLE: usize = 4;

    fn group_fault(group: &CacheGroup) -> Option<String> {
        let most = match group.form {
            Form::State { .. } => [MAX_RECURRENT_SIZE; 2],
            _ => [MAX_KEY_SIZE, MAX_VALUE_SIZE],
        };
        let mut sizes = [group.head_size, group.value_size()].into_iter().zip(most);
        sizes.find_map(|(size, most)| Self::size_fault("a head's size", size, most))
    }

    fn op_fault(op: &Op) -> Option<String> {
        match op {
            Op::Experts(op) if op.routed.len() > MAX_EXPERTS => {
                Some(format!("a layer has at most {MAX_EXPERTS} experts, not {}", op.routed.len()))
            }
            Op::PerHead(op) => {
                Self::row_fault(op.input_size(), &format!("the input of {}", op.weights[0].name))
            }
            _ => None,
        }
    }
}
