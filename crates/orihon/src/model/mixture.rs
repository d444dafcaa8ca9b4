//! Mixtures of experts.

use std::sync::Arc;

use super::assembly::{Assembly, Stack};
use super::dimensions::MAX_WIDTH;
use super::feed_forward::{self, GATED};
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::{Activation, Buffer, Epilogue, Expert, Experts, Norm, Op, Routing, Tensor};

const MAX_EXPERTS: usize = 4096;

#[derive(Clone)]
pub struct Mixture {
    pub routing: Routing,
    pub inner: usize,
    pub activation: Activation,
}

impl Mixture {
    /// `keys` give the number of experts, how many a token takes, and their width. It routes by
    /// [`Routing::top`].
    pub fn read(config: &Json, keys: [&str; 3], activation: Activation) -> Result<Self> {
        let config = &config.aliased(&[("num_local_experts", keys[0]), ("num_experts", keys[0])]);
        let count = config.required_size(keys[0], MAX_EXPERTS)?;
        let routing = Routing::top(config.required_size(keys[1], count)?, count);
        Ok(Self { routing, inner: config.required_size(keys[2], MAX_WIDTH)?, activation })
    }

    pub fn count(&self) -> usize {
        self.routing.scales.len()
    }

    pub fn router(&self, a: &mut Assembly, module: &str, biased: bool) -> Result<Stack> {
        a.stack(&[(module, self.count())], a.hidden(), biased)
    }

    /// The expert that every token takes.
    pub fn shared(&self, a: &mut Assembly, module: &str, inner: usize) -> Result<Expert> {
        let stacks = feed_forward::gated(a, (module, GATED), inner, false)?;
        self.expert(a, stacks)
    }

    /// The experts under `module`: each in modules of these `names`, or all together in a tensor
    /// for each product.
    pub fn experts(
        &self,
        a: &mut Assembly,
        (module, names): (&str, [&str; 3]),
        biased: bool,
    ) -> Result<Vec<[Stack; 2]>> {
        let (count, hidden, inner) = (self.count(), a.hidden(), self.inner);
        if !a.stores(&format!("{module}.down_proj")) {
            let own = |index| {
                feed_forward::gated(a, (&format!("{module}.{index}"), names), inner, biased)
            };
            return (0..count).map(own).collect();
        }
        let is_fused = a.stores(&format!("{module}.gate_up_proj"));
        let mut all = |name, rows, columns| {
            let name = &format!("{module}.{name}");
            let matrices = a.tensor(name, &[count, rows, columns])?.cut(count);
            stacks(a, name, matrices, biased)
        };
        let gates: Vec<_> = match is_fused {
            true => all("gate_up_proj", 2 * inner, hidden)?.iter().map(Stack::halves).collect(),
            false => {
                let (gates, ups) =
                    (all("gate_proj", inner, hidden)?, all("up_proj", inner, hidden)?);
                gates.into_iter().zip(ups).map(|(gate, up)| gate.above(up)).collect()
            }
        };
        Ok(gates.into_iter().zip(all("down_proj", hidden, inner)?).map(Into::into).collect())
    }

    fn expert(&self, a: &Assembly, [gates, down]: [Stack; 2]) -> Result<Expert> {
        let gates = a.linear(
            (Buffer::Hidden, None),
            gates,
            Epilogue::Gate(self.activation),
            Buffer::Inner,
        )?;
        Ok([gates, a.linear((Buffer::Inner, None), down, Epilogue::Store, Buffer::Branch)?])
    }

    /// With no shared expert, and into the residual stream.
    pub fn op(&self, a: &Assembly, norm: Norm, experts: Vec<[Stack; 2]>) -> Result<Experts> {
        let routed = experts.into_iter().map(|own| self.expert(a, own)).collect::<Result<_>>()?;
        let (routing, output) = (self.routing.clone(), Buffer::Hidden);
        Ok(Experts { norm, routing, routed, shared: None, gates_shared: false, output })
    }

    /// `module`'s `gate`, and the op of its `experts` under the norm that Llama has there.
    pub fn usual(
        &self,
        a: &mut Assembly,
        module: &str,
        names: [&str; 3],
    ) -> Result<(Stack, Experts)> {
        let router = self.router(a, &format!("{module}.gate"), false)?;
        let norm = a.norm("post_attention_layernorm", a.hidden())?;
        let experts = self.experts(a, (&format!("{module}.experts"), names), false)?;
        Ok((router, self.op(a, norm, experts)?))
    }
}

/// Each expert's matrix of the tensor `name`, with its row of that tensor's biases.
pub fn stacks(
    a: &mut Assembly,
    name: &str,
    matrices: Vec<Arc<Tensor>>,
    biased: bool,
) -> Result<Vec<Stack>> {
    let (count, rows) = (matrices.len(), matrices[0].rows);
    let biases =
        biased.then(|| a.tensor(&format!("{name}_bias"), &[count, rows])?.to_f32()).transpose()?;
    let bias = |index: usize| biases.as_ref().map(|all| all[index * rows..][..rows].into());
    Ok(matrices
        .into_iter()
        .enumerate()
        .map(|(index, own)| Stack { weights: vec![own], bias: bias(index) })
        .collect())
}

/// The router, which has the experts' norm, and then the experts.
pub fn add(a: &mut Assembly, router: Stack, experts: Experts) -> Result<()> {
    a.project((Buffer::Hidden, Some(experts.norm.clone())), router, Buffer::Scores)?;
    a.push(Op::Experts(experts.into()));
    Ok(())
}
