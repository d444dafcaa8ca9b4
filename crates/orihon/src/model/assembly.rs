//! A program in the making, and the tensors that it has not taken yet.

use std::sync::Arc;

use crate::Result;
use crate::checkpoint::{Scheme, Sentences, Weights};
use crate::ops::{
    Buffer, CacheGroup, CacheLayer, Epilogue, Linear, Norm, Normalise, Op, Program, Tensor,
};

pub struct Assembly {
    pub weights: Weights,
    pub program: Program,
    pub norms: Norms,
    /// These two are as in [`Architecture`](super::Architecture).
    pub sentences: Sentences,
    pub scores_pairs: bool,
    /// Tensors whose names begin or end with one of these may go unused.
    pub spare: Vec<String>,
    /// For each layer, whether its values are needed.
    pub wanted: Vec<bool>,
    scheme: Option<Scheme>,
    /// What the names of all but the head begin with.
    body: &'static str,
    /// What is put before each name now.
    prefix: String,
}

/// How a family normalises.
#[derive(Clone, Copy)]
pub enum Norms {
    /// Each has an epsilon.
    Rms(f32),
    /// The stored weights are one less than the factors.
    RmsLessOne(f32),
    Layer(f32),
}

/// Matrices of one width, stacked by rows, with a bias for each row or for none.
#[derive(Clone)]
pub struct Stack {
    pub weights: Vec<Arc<Tensor>>,
    pub bias: Option<Vec<f32>>,
}

/// What a product reads, and its norm.
pub type Input = (Buffer, Option<Norm>);

impl Norms {
    pub fn epsilon(self) -> f32 {
        let (Self::Rms(epsilon) | Self::RmsLessOne(epsilon) | Self::Layer(epsilon)) = self;
        epsilon
    }
}

impl Stack {
    /// A matrix for each list of rows. This stack is a single matrix.
    pub fn split(&self, parts: impl IntoIterator<Item = Vec<usize>>) -> Self {
        let parts = Vec::from_iter(parts);
        let weights = parts.iter().map(|rows| self.weights[0].select(rows.clone())).collect();
        let biases = |bias: &Vec<f32>| parts.iter().flatten().map(|&row| bias[row]).collect();
        Self { weights, bias: self.bias.as_ref().map(biases) }
    }

    /// Its upper half and its lower.
    pub fn halves(&self) -> Self {
        let half = self.weights[0].rows / 2;
        self.split([0..half, half..2 * half].map(Vec::from_iter))
    }

    /// Both have a bias, or neither.
    pub fn above(mut self, other: Self) -> Self {
        self.weights.extend(other.weights);
        self.bias.iter_mut().for_each(|bias| bias.extend(other.bias.iter().flatten()));
        self
    }
}

impl Assembly {
    pub fn new(weights: Weights, scheme: Option<Scheme>, sentences: Sentences) -> Self {
        let (program, prefix, scores_pairs, wanted) = Default::default();
        let spare = vec!["rotary_emb.inv_freq".into()];
        Self {
            weights,
            program,
            norms: Norms::Rms(0.0),
            sentences,
            scores_pairs,
            spare,
            wanted,
            scheme,
            body: "",
            prefix,
        }
    }

    /// Looks for the model under each of `bodies`, by a tensor that it must have.
    pub fn begin(
        &mut self,
        hidden_size: usize,
        norms: Norms,
        bodies: &[&'static str],
        marker: &str,
    ) {
        let found = bodies.iter().find(|body| self.weights.stores(&format!("{body}{marker}")));
        (self.program.hidden_size, self.norms) = (hidden_size, norms);
        self.body = found.unwrap_or(&bodies[0]);
        self.enter("");
        self.weights.skim(!self.wants_ends()[0]);
    }

    /// Whether the first layer is wanted, and so the embedding; and the last, and so the head.
    pub fn wants_ends(&self) -> [bool; 2] {
        [self.wanted.first(), self.wanted.last()].map(|wanted| wanted == Some(&true))
    }

    /// The ops from here on are the next layer's, whose names are within `layers` and its number.
    pub fn enter_layer(&mut self, layers: &str) {
        let index = self.program.layers.len();
        self.program.layers.push(self.program.ops.len());
        self.weights.skim(!self.wanted[index]);
        self.enter(format!("{layers}.{index}."));
    }

    /// What follows the layers is small, and some of it is needed wherever texts are read.
    pub fn leave_layers(&mut self) {
        self.weights.skim(false);
        self.enter("");
    }

    pub fn body(&self) -> &'static str {
        self.body
    }

    /// From now on names are within this part of the body, such as `layers.3.`.
    pub fn enter(&mut self, path: impl AsRef<str>) {
        self.prefix = format!("{}{}", self.body, path.as_ref());
    }

    pub fn name(&self, local: &str) -> String {
        format!("{}{local}", self.prefix)
    }

    pub fn hidden(&self) -> usize {
        self.program.hidden_size
    }

    pub fn stores(&self, local: &str) -> bool {
        self.weights.stores(&self.name(local))
    }

    pub fn vector(&mut self, local: &str, length: usize) -> Result<Vec<f32>> {
        self.weights.vector(&self.name(local), length)
    }

    /// Floating-point values of any shape, as rows of the last axis.
    pub fn tensor(&mut self, local: &str, shape: &[usize]) -> Result<Arc<Tensor>> {
        self.weights.tensor(&self.name(local), shape)
    }

    pub fn norm(&mut self, module: &str, width: usize) -> Result<Norm> {
        // BERT's first releases have other names.
        let names = if self.stores(&format!("{module}.gamma")) {
            ["gamma", "beta"]
        } else {
            ["weight", "bias"]
        };
        let [weight, bias] = names.map(|name| format!("{module}.{name}"));
        let mut norm = Norm::rms(self.vector(&weight, width)?, self.norms.epsilon());
        match self.norms {
            Norms::Rms(_) => {}
            Norms::RmsLessOne(_) => norm.weight.iter_mut().for_each(|weight| *weight += 1.0),
            Norms::Layer(_) => norm.bias = Some(self.vector(&bias, width)?),
        }
        Ok(norm)
    }

    /// The residual stream under one of its norms.
    pub fn normed(&mut self, module: &str) -> Result<Input> {
        Ok((Buffer::Hidden, Some(self.norm(module, self.hidden())?)))
    }

    /// `parts` are modules, each with its height.
    pub fn stack(&mut self, parts: &[(&str, usize)], width: usize, biased: bool) -> Result<Stack> {
        let (mut weights, mut bias) = (Vec::new(), biased.then(Vec::new));
        for &(module, rows) in parts {
            let name = self.name(module);
            weights.push(match self.scheme {
                Some(scheme) => scheme.matrix(&mut self.weights, &name, [rows, width])?,
                None => self.weights.matrix(&format!("{name}.weight"), rows, width)?,
            });
            if let Some(bias) = &mut bias {
                bias.extend(self.weights.vector(&format!("{name}.bias"), rows)?);
            } else if let Some(scheme) = self.scheme {
                scheme.drop_empty_bias(&mut self.weights, &name, rows)?;
            }
        }
        Ok(Stack { weights, bias })
    }

    pub fn linear(
        &self,
        (input, norm): Input,
        Stack { weights, bias }: Stack,
        epilogue: Epilogue,
        output: Buffer,
    ) -> Result<Linear> {
        let input_order = weights[0].input_order().map(Vec::from);
        if let Some(other) = weights.iter().find(|w| w.input_order() != input_order.as_deref()) {
            let problem = format!("orders its inputs (g_idx) otherwise than {}", weights[0].name);
            return Err(self
                .weights
                .fault(&other.name, format!("{problem}, which is unsupported")));
        }
        Ok(Linear { input, norm, input_order, weights, bias, epilogue, output })
    }

    pub fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    /// A plain product, which is added to the output if that is `Hidden`.
    pub fn project(&mut self, input: Input, stack: Stack, output: Buffer) -> Result<()> {
        let epilogue = if output == Buffer::Hidden { Epilogue::Add } else { Epilogue::Store };
        self.linear(input, stack, epilogue, output).map(|linear| self.push(Op::Linear(linear)))
    }

    /// Normalises a row as wide as the residual stream. See [`Normalise`].
    pub fn normalise(&mut self, input: Buffer, module: &str, output: Buffer) -> Result<()> {
        let (width, norm) = (self.hidden(), self.norm(module, self.hidden())?);
        self.push(Op::Normalise(Normalise { input, width, norm, output, scale: 1.0 }));
        Ok(())
    }

    /// A new layer in the group of this shape.
    pub fn cache(&mut self, shape: CacheGroup) -> CacheLayer {
        let groups = &mut self.program.groups;
        let same = |a: &CacheGroup, b: &CacheGroup| CacheGroup { layers: b.layers, ..*a } == *b;
        let group = intern(groups, CacheGroup { layers: 0, ..shape }, same);
        groups[group].layers += 1;
        CacheLayer { group, layer: groups[group].layers - 1 }
    }

    pub fn finish(mut self) -> Result<Program> {
        if let Some(scheme) = self.scheme {
            scheme.drop_calibration(&mut self.weights);
        }
        let is_spare = |name: &str| {
            self.spare.iter().any(|part| name.starts_with(part) || name.ends_with(part))
        };
        self.weights.finish(is_spare).map(|()| self.program)
    }
}

/// The index of the item that is the same as `new`, which is added if there is none.
pub fn intern<T>(items: &mut Vec<T>, new: T, same: impl Fn(&T, &T) -> bool) -> usize {
    items.iter().position(|item| same(item, &new)).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}
