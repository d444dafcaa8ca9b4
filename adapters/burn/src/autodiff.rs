//! The two passes on any backend that lends its buffers, and the node that joins them.

use burn::Tensor;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, DispatchKindConversion, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, GradientCheckpointingStrategy, Shape};
use orihon::attention::{self, Attention, Batch, Operands};

use crate::backends::Lender;
use crate::options::next_seed;
use crate::problem::{Problem, data_type};
use crate::{Error, Result};

/// Both passes of one call. Its tensors have the library's order of axes: tokens before heads.
#[derive(Debug, Clone)]
struct Job<B: Backend> {
    attention: Attention,
    batch: Batch,
    seed: u64,
    /// Queries, keys and values, then the output and its log-sum-exp once they are known.
    tensors: Vec<FloatTensor<B>>,
    addends: Option<FloatTensor<B>>,
}

#[derive(Debug)]
struct Node;

pub fn attend<B: Lender>(problem: Problem) -> Result<Tensor<4>>
where
    DispatchTensor: DispatchKindConversion<B>
        + DispatchKindConversion<Autodiff<B, NoCheckpointing>>
        + DispatchKindConversion<Autodiff<B, BalancedCheckpointing>>,
{
    let mut job = Job::<B>::new(&problem)?;
    match problem.inputs[0].gradient_checkpointing_strategy() {
        None => job.forward(false).map(Tensor::from_primitive::<B>),
        Some(GradientCheckpointingStrategy::Disabled) => track::<B, NoCheckpointing>(job, problem),
        Some(GradientCheckpointingStrategy::Balanced) => {
            track::<B, BalancedCheckpointing>(job, problem)
        }
    }
}

fn primitive<B: Backend>(tensor: Tensor<4>) -> Result<FloatTensor<B>>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    tensor.try_into_primitive::<B>().map_err(|cause| Error(format!("{cause:?}")))
}

fn track<B: Lender, C: CheckpointStrategy>(mut job: Job<B>, problem: Problem) -> Result<Tensor<4>>
where
    DispatchTensor: DispatchKindConversion<Autodiff<B, C>>,
{
    let [queries, keys, values] =
        problem.inputs.map(|input| primitive::<Autodiff<B, C>>(input).map(|own| own.node()));
    let node = <Node as Backward<B, 3>>::prepare::<C>(Node, [queries?, keys?, values?]);
    Ok(Tensor::from_primitive::<Autodiff<B, C>>(match node.compute_bound().stateful() {
        OpsKind::Tracked(node) => job.forward(true).map(|output| node.finish(job, output))?,
        OpsKind::UnTracked(node) => node.finish(job.forward(false)?),
    }))
}

impl<B: Lender> Job<B> {
    fn new(problem @ Problem { inputs, addends, options }: &Problem) -> Result<Self>
    where
        DispatchTensor: DispatchKindConversion<B>,
    {
        let [[batch, heads, tokens, size], [_, kv_heads, keys, _], [.., value_size]] =
            inputs.each_ref().map(Tensor::dims);
        let mut attention =
            Attention::new(data_type("queries", inputs[0].dtype())?, heads, kv_heads, size)
                .value_size(value_size)
                .scale(problem.scale() as f32)
                .dropout(options.dropout as f32);
        if options.causal {
            attention = attention.causal();
        }
        if options.deterministic {
            attention = attention.deterministic();
        }
        if let Some(addends) = addends {
            attention = attention.mask(data_type("bias", addends.dtype())?);
        }
        let seed = options.seed.or_else(|| (options.dropout > 0.0).then(next_seed)).unwrap_or(0);
        let by_token =
            |input: &Tensor<4>| primitive::<B>(input.clone().without_autodiff().swap_dims(1, 2));
        Ok(Self {
            attention,
            batch: Batch::dense(batch, tokens, keys),
            seed,
            tensors: inputs.iter().map(by_token).collect::<Result<_>>()?,
            addends: addends.clone().map(primitive::<B>).transpose()?,
        })
    }

    /// `inputs` end with the addends, if there are any.
    fn operands<'a, T>(
        &self,
        inputs: &[attention::Tensor<'a>],
        [output, log_sums]: [T; 2],
    ) -> Operands<'a, T> {
        let all = Operands::new(inputs[0], inputs[1], inputs[2], output).log_sums(log_sums);
        self.addends.iter().fold(all.seed(self.seed), |all, _| all.mask(inputs[inputs.len() - 1]))
    }

    fn forward(&mut self, trains: bool) -> Result<FloatTensor<B>> {
        let ([batch, tokens, heads, _], dtype) =
            (self.tensors[0].shape().dims(), self.tensors[0].dtype());
        let outputs = [
            (Shape::new([batch, tokens, heads, self.tensors[2].shape()[3]]), dtype),
            (Shape::new([batch, tokens, heads]), DType::F32),
        ];
        let inputs = self.tensors.iter().chain(&self.addends).cloned().collect();
        let results = B::lend(inputs, outputs, |plans, inputs, results| {
            // What the backward pass refuses shows now, while it can still be an error.
            if trains {
                plans.backward(&self.attention, &self.batch)?;
            }
            plans.forward(&self.attention, &self.batch)?.run(self.operands(inputs, results))
        })?;
        self.tensors.extend(results);
        Ok(B::float_swap_dims(self.tensors[3].clone(), 1, 2))
    }

    fn backward(&self, of_output: FloatTensor<B>) -> Result<[FloatTensor<B>; 3]> {
        let outputs =
            [0, 1, 2].map(|input| (self.tensors[input].shape(), self.tensors[input].dtype()));
        let of_output = B::float_cast(B::float_swap_dims(of_output, 1, 2), outputs[0].1.into());
        let inputs =
            self.tensors.iter().chain([&of_output]).chain(&self.addends).cloned().collect();
        let gradients = B::lend(inputs, outputs, |plans, inputs, [queries, keys, values]| {
            let gradients = attention::Gradients::new(queries, keys, values, inputs[5]);
            let operands = self.operands(inputs, [inputs[3], inputs[4]]);
            plans.backward(&self.attention, &self.batch)?.run(operands, gradients)
        })?;
        Ok(gradients.map(|gradient| B::float_swap_dims(gradient, 1, 2)))
    }
}

impl<B: Lender> Backward<B, 3> for Node {
    type State = Job<B>;

    fn backward(self, ops: Ops<Job<B>, 3>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradients = ops.state.backward(grads.consume::<B>(&ops.node));
        let gradients =
            gradients.unwrap_or_else(|error| panic!("attention's backward pass: {error}"));
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}
