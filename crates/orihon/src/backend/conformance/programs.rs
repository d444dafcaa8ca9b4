//! Small programs with random weights.

use std::sync::Arc;

use crate::ops::{
    Activation, Attend, Buffer, CacheGroup, CacheLayer, Element, Epilogue, Linear, Norm, Op,
    Program, Rope, RopeAndStore, Source, Tensor, random,
};

/// The shape of some attention layers that share a cache group.
#[derive(Clone, Copy)]
pub struct Heads {
    pub query_heads: usize,
    pub group: CacheGroup,
    pub qk_norm: bool,
}

pub struct Maker {
    pub element: Element,
    /// Makes matrices FP8, with a scale for this many rows and columns.
    pub fp8_tile: Option<[usize; 2]>,
    pub program: Program,
    seed: u64,
}

impl Maker {
    pub fn new(element: Element, hidden_size: usize) -> Self {
        let program = Program { hidden_size, ..Program::default() };
        Self { element, fp8_tile: None, program, seed: 0 }
    }

    pub fn tensor(&mut self, rows: usize, columns: usize, deviation: f32) -> Arc<Tensor> {
        let Some(tile) = self.fp8_tile else {
            return self.random(self.element, [rows, columns], deviation);
        };
        let codes = self.random(Element::Fp8, [rows, columns], 64.0);
        let grid = [rows.div_ceil(tile[0]), columns.div_ceil(tile[1])];
        let scales = self.random(Element::F32, grid, deviation / 64.0);
        let source = Source::Fp8 { codes, scales, tile };
        Arc::new(Tensor { name: "random".into(), element: Element::Bf16, rows, columns, source })
    }

    fn random(
        &mut self,
        element: Element,
        [rows, columns]: [usize; 2],
        deviation: f32,
    ) -> Arc<Tensor> {
        self.seed += 1;
        let source = Source::Random { seed: random::bits(self.seed, 0), deviation };
        Arc::new(Tensor { name: "random".into(), element, rows, columns, source })
    }

    pub fn vector(&mut self, length: usize, mean: f32, deviation: f32) -> Vec<f32> {
        self.seed += 1;
        let seed = random::bits(self.seed, 0);
        (0..length as u64).map(|index| mean + deviation * random::bell(seed, index)).collect()
    }

    /// Its epsilon is large enough to matter.
    pub fn norm(&mut self, width: usize) -> Norm {
        Norm::rms(self.vector(width, 1.0, 0.2), 0.1)
    }

    /// A product out of the normed residual stream, whose outputs are about as large as its inputs.
    pub fn project(&mut self, heights: &[usize], biased: bool, epilogue: Epilogue, output: Buffer) {
        let width = self.program.hidden_size;
        let deviation = (width as f32).powf(-0.5);
        let weights = heights.iter().map(|&rows| self.tensor(rows, width, deviation)).collect();
        let bias = biased.then(|| self.vector(heights.iter().sum(), 0.0, 0.5));
        let (input, norm) = (Buffer::Hidden, Some(self.norm(width)));
        let linear = Linear { input, norm, input_order: None, weights, bias, epilogue, output };
        self.program.ops.push(Op::Linear(linear));
    }

    /// A product that is added to the residual stream.
    pub fn add_back(&mut self, input: Buffer, width: usize, biased: bool) {
        let rows = self.program.hidden_size;
        let weights = vec![self.tensor(rows, width, (width as f32).powf(-0.5))];
        let bias = biased.then(|| self.vector(rows, 0.0, 0.5));
        let (norm, epilogue, output) = (None, Epilogue::Add, Buffer::Hidden);
        let linear = Linear { input, norm, input_order: None, weights, bias, epilogue, output };
        self.program.ops.push(Op::Linear(linear));
    }

    /// A gate with SiLU, and the product that adds it back.
    pub fn feed_forward(&mut self, inner: usize, biased: [bool; 2]) {
        self.project(&[inner; 2], biased[0], Epilogue::Gate(Activation::Silu), Buffer::Inner);
        self.add_back(Buffer::Inner, inner, biased[1]);
    }

    pub fn last_linear(&mut self) -> &mut Linear {
        self.program.ops.iter_mut().flat_map(Op::linears_mut).last().expect("one was added")
    }

    /// With a rope of the same number, which turns this many values.
    pub fn add_group(&mut self, group: CacheGroup, turned: usize) {
        let frequency = |pair| 1e4f32.powf(-2.0 * pair as f32 / turned as f32);
        let frequencies = (0..turned / 2).map(frequency).collect();
        self.program.groups.push(group);
        self.program.ropes.push(Rope { frequencies, long_frequencies: None, magnitude: 1.1 });
    }

    pub fn attention(&mut self, Heads { query_heads, group, qk_norm }: Heads) {
        let (index, size) = (self.program.groups.len(), group.head_size);
        self.add_group(group, size);
        for layer in 0..group.layers {
            let heights = [query_heads, group.kv_heads, group.kv_heads].map(|heads| heads * size);
            self.project(&heights, false, Epilogue::Store, Buffer::Qkv);
            let cache = CacheLayer { group: index, layer };
            let [query_norm, key_norm] = [(); 2].map(|()| qk_norm.then(|| self.norm(size)));
            let store = RopeAndStore {
                query_norm,
                key_norm,
                ..RopeAndStore::new(query_heads, Some(index), cache)
            };
            let attend = Attend::new(query_heads, (size as f32).powf(-0.5), cache);
            self.program.ops.extend([Op::RopeAndStore(store), Op::Attend(attend)]);
            self.add_back(Buffer::Attended, heights[0], false);
        }
    }
}
