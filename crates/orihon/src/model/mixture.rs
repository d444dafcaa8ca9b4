//! Mixtures of experts.

use super::assembly::{Assembly, Stack};
use super::dimensions::MAX_WIDTH;
use super::feed_forward;
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::{Activation, Buffer, Epilogue, Expert, Experts, Norm, Op, Routing};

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

    /// The experts under `module`: each in modules of these `names`, or all in two tensors.
    pub fn experts(
        &self,
        a: &mut Assembly,
        (module, names): (&str, [&str; 3]),
        biased: bool,
    ) -> Result<Vec<[Stack; 2]>> {
        let (count, hidden, inner) = (self.count(), a.hidden(), self.inner);
        let [gates, downs] = ["gate_up_proj", "down_proj"].map(|name| format!("{module}.{name}"));
        if !a.stores(&gates) {
            let own = |index| {
                feed_forward::gated(a, (&format!("{module}.{index}"), names), inner, biased)
            };
            return (0..count).map(own).collect();
        }
        let all = [
            a.tensor(&gates, &[count, 2 * inner, hidden])?,
            a.tensor(&downs, &[count, hidden, inner])?,
        ];
        let own = |index: usize| {
            let [gates, down] = all.each_ref().map(|all| {
                let rows = all.rows / count;
                Stack { weights: vec![all.select(index * rows..(index + 1) * rows)], bias: None }
            });
            [gates.halves(), down]
        };
        Ok((0..count).map(own).collect())
    }

    pub fn expert(&self, a: &Assembly, [gates, down]: [Stack; 2]) -> Result<Expert> {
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

    /// The op of `module`'s `experts`, under the norm that Llama has there.
    pub fn usual_op(&self, a: &mut Assembly, module: &str, names: [&str; 3]) -> Result<Experts> {
        let norm = a.norm("post_attention_layernorm", a.hidden())?;
        let experts = self.experts(a, (&format!("{module}.experts"), names), false)?;
        self.op(a, norm, experts)
    }
}

/// The router, which has the experts' norm, and then the experts.
pub fn add(a: &mut Assembly, router: Stack, experts: Experts) -> Result<()> {
    a.project((Buffer::Hidden, Some(experts.norm.clone())), router, Buffer::Scores)?;
    a.push(Op::Experts(experts.into()));
    Ok(())
}
