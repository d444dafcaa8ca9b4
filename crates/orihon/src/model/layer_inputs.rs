//! A second, narrow embedding for each layer.

use std::f32::consts::FRAC_1_SQRT_2;

use super::assembly::Assembly;
use super::decoder::Decoder;
use super::dimensions::{Dimensions, MAX_WIDTH};
use super::feed_forward;
use crate::Result;
use crate::checkpoint::Json;
use crate::ops::Buffer::{Branch, Hidden, PerLayer};
use crate::ops::{Activation, Embed, Epilogue, Lookup, Normalise, Op};

pub struct LayerInputs {
    size: usize,
    dimensions: Dimensions,
    activation: Activation,
}

impl LayerInputs {
    pub fn read(config: &Json, decoder: &Decoder) -> Result<Option<Self>> {
        let Decoder { dimensions, activation, .. } = *decoder;
        let size = config.count("hidden_size_per_layer_input", MAX_WIDTH / dimensions.layers)?;
        let Some(size) = size.filter(|&size| size > 0) else { return Ok(None) };
        let is_all = |size| size == dimensions.vocabulary as f64;
        config.number("vocab_size_per_layer_input", "the same as vocab_size", is_all)?;
        Ok(Some(Self { size, dimensions, activation }))
    }

    /// At the start of the first layer: half a projection of the token's embedding, and half a table.
    pub fn make(&self, a: &mut Assembly) -> Result<()> {
        let Self { size, dimensions: Dimensions { vocabulary, layers, hidden, .. }, .. } = *self;
        let width = layers * size;
        a.enter("");
        let projection = a.stack(&[("per_layer_model_projection", width)], hidden, false)?;
        a.project((Hidden, None), projection, PerLayer)?;
        let mut norm = a.norm("per_layer_projection_norm", size)?;
        // Of dividing the projection by the root of the hidden size, the norm leaves only this.
        norm.epsilon *= hidden as f32;
        let scale = FRAC_1_SQRT_2;
        a.push(Op::Normalise(Normalise { input: PerLayer, width, norm, output: PerLayer, scale }));
        let table = a.tensor("embed_tokens_per_layer.weight", &[vocabulary, width])?;
        let scale = scale * (size as f32).sqrt();
        a.push(Op::Embed(Embed { table, by: Lookup::Token, scale, output: PerLayer }));
        a.enter("layers.0.");
        Ok(())
    }

    /// At the end of each layer.
    pub fn add(&self, a: &mut Assembly, layer: usize) -> Result<()> {
        let modules = ["per_layer_input_gate", "per_layer_projection"];
        let stacks = feed_forward::plain(a, modules, self.size, false)?;
        let epilogue = Epilogue::GateLayerInput(self.activation, layer * self.size);
        feed_forward::add(a, (Hidden, None), stacks, epilogue, Branch)?;
        a.normalise(Branch, "post_per_layer_input_norm", Hidden)
    }
}
