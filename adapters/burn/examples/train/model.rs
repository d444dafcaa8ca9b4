//! A small transformer over bytes.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::ops::AttentionModuleOptions;
use orihon_burn::{Attention, AttentionConfig, Result};

const VOCABULARY: usize = 256;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub length: usize,
    pub batch: usize,
}

#[derive(Module, Debug)]
pub struct Transformer {
    bytes: Embedding,
    positions: Embedding,
    layers: Vec<Layer>,
    norm: LayerNorm,
    head: Linear,
}

#[derive(Module, Debug)]
struct Layer {
    heads: usize,
    norms: [LayerNorm; 2],
    qkv: Linear,
    attention: Attention,
    projection: Linear,
    up: Linear,
    down: Linear,
}

impl Transformer {
    pub fn new(Sizes { layers, heads, width, length, .. }: Sizes, device: &Device) -> Result<Self> {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let norm = || LayerNormConfig::new(width).init(device);
        let layer = |_| {
            Ok(Layer {
                heads,
                norms: [norm(), norm()],
                qkv: linear(width, 3 * width),
                attention: AttentionConfig::new().with_causal(true).init()?,
                projection: linear(width, width),
                up: linear(width, 4 * width),
                down: linear(4 * width, width),
            })
        };
        Ok(Self {
            bytes: EmbeddingConfig::new(VOCABULARY, width).init(device),
            positions: EmbeddingConfig::new(length, width).init(device),
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            norm: norm(),
            head: linear(width, VOCABULARY),
        })
    }

    /// Of predicting each byte from those before it.
    pub fn loss(&self, text: Tensor<2, Int>, fused: bool) -> Result<Tensor<1>> {
        let (length, device) = (text.dims()[1] - 1, text.device());
        let positions =
            self.positions.forward(Tensor::arange(0..length as i64, &device).unsqueeze());
        let mut x = self.bytes.forward(text.clone().narrow(1, 0, length)) + positions;
        for layer in &self.layers {
            x = layer.forward(x, fused)?;
        }
        let logits = self.head.forward(self.norm.forward(x)).flatten(0, 1);
        let loss = CrossEntropyLossConfig::new().init(&device);
        Ok(loss.forward(logits, text.narrow(1, 1, length).flatten(0, 1)))
    }
}

impl Layer {
    fn forward(&self, x: Tensor<3>, fused: bool) -> Result<Tensor<3>> {
        let ([batch, length, width], heads) = (x.dims(), self.heads);
        let qkv = self.qkv.forward(self.norms[0].forward(x.clone()));
        let qkv = qkv.reshape([batch, length, 3 * heads, width / heads]).swap_dims(1, 2);
        let [q, k, v] = [0, 1, 2].map(|part| qkv.clone().narrow(1, part * heads, heads));
        let attended = if fused {
            self.attention.forward(q, k, v, None)?
        } else {
            let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
            burn::tensor::module::attention(q, k, v, None, None, causal)
        };
        let x =
            x + self.projection.forward(attended.swap_dims(1, 2).reshape([batch, length, width]));
        Ok(x.clone() + self.down.forward(gelu(self.up.forward(self.norms[1].forward(x)))))
    }
}
