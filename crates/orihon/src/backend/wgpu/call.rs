//! A shader with its arguments. `B` names a buffer, so that calls can be described with no device.

use super::shader::{Constant, Role, Shader, TensorSlot};
use crate::ops::attention::View;

/// As in `wgsl/common.wgsl`. No axis of a grid may have more than 65,535 workgroups.
const GRID_WIDTH: usize = 1 << 15;
/// Stands for no index.
pub const NONE: u32 = u32::MAX;

/// Workgroups on three axes. If any has none, nothing runs.
pub type Grid = [usize; 3];

#[derive(Debug, Clone)]
pub struct Call<B> {
    pub shader: Shader,
    pub arguments: Vec<u32>,
    pub bindings: Vec<(&'static str, B)>,
}

/// A view whose address counts from the start of its binding.
#[derive(Debug, Clone)]
pub struct Bound<B> {
    pub view: View,
    pub buffer: B,
}

/// Any number of workgroups on the first two axes. `flat` in the shader numbers them, and gives
/// some beyond `count` too.
pub fn flat_grid(count: usize, depth: usize) -> Grid {
    [count.min(GRID_WIDTH), count.div_ceil(GRID_WIDTH), depth]
}

impl<B: Clone> Call<B> {
    pub fn new(name: &'static str, files: &[&'static str], threads: usize) -> Self {
        let (files, constants, fields, tensors) = (files.into(), vec![], vec![], vec![]);
        let shader = Shader { name, files, constants, fields, tensors };
        Self { shader, arguments: Vec::new(), bindings: Vec::new() }.constant("THREADS", threads)
    }

    /// Each value makes another pipeline, so only what shapes the code should be a constant.
    pub fn constant(mut self, name: &'static str, count: usize) -> Self {
        self.shader.constants.push((name, Constant::Count(count)));
        self
    }

    pub fn flag(mut self, name: &'static str, flag: bool) -> Self {
        self.shader.constants.push((name, Constant::Flag(flag)));
        self
    }

    pub fn numbers<const N: usize>(self, numbers: [(&str, usize); N]) -> Self {
        numbers
            .into_iter()
            .fold(self, |call, (name, own)| call.word(name.into(), "u32", own as u32))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.word(name.into(), "f32", value.to_bits())
    }

    pub fn bind<const N: usize>(mut self, buffers: [(&'static str, B); N]) -> Self {
        self.bindings.extend(buffers);
        self
    }

    pub fn tensor(mut self, name: &'static str, role: Role, tensor: Option<&Bound<B>>) -> Self {
        let view = tensor.map(|tensor| tensor.view);
        self.shader.tensors.push(TensorSlot { name, data_type: view.map(|v| v.data_type), role });
        self.bindings.extend(tensor.map(|tensor| (name, tensor.buffer.clone())));
        let places =
            view.map_or([0; 5], |View { address, strides: [a, b, c, d], data_type, .. }| {
                [address as usize, a, b, c, d].map(|bytes| bytes / data_type.bytes())
            });
        for (field, place) in ["start", "a", "b", "c", "d"].into_iter().zip(places) {
            self = self.numbers([(&format!("{name}_{field}"), place)]);
        }
        self.float(&format!("{name}_scale"), view.map_or(1.0, |view| view.scale))
    }

    fn word(mut self, name: String, kind: &'static str, word: u32) -> Self {
        self.shader.fields.push((name, kind));
        self.arguments.push(word);
        self
    }
}
