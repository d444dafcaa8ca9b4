//! A program as a list of calls, with the sizes of their buffers. It needs no device.

use std::collections::HashMap;

use super::inputs::Layout;
use super::product::Sheet;
use crate::backend::wgpu::call::{Call, Grid};
use crate::device::wgpu::Abilities;
use crate::ops::attention::Variant;
use crate::ops::{Buffer, CacheLayer, Element, Op, Program};

/// A buffer that calls bind.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Held {
    /// In f32, like all below.
    Rows(Buffer),
    /// The input of a product, after its norm.
    Normed,
    /// For each row of a product's input, its highest magnitude.
    Peaks,
    /// For each row, its experts with their weights.
    Choices,
    /// The choices in the order of their experts, and then the segments that they make.
    Routes,
    ExpertInner,
    /// These two have a row for each choice.
    Reordered,
    ExpertOutput,
    SharedOutput,
    Logits,
    /// The logits of draws, which become their weights.
    Chances,
    /// Picked tokens, or pooled vectors.
    Results,
    /// What the host uploads: see `inputs.rs` and `head.rs`.
    Step,
    Picks,
    /// Attention's, for a cache group.
    Plan(usize),
    Partials,
    Vector(usize),
    Sheet(usize),
    Cache(CacheLayer),
}

/// What the grids of a step depend on.
#[derive(Debug, Clone, Default)]
pub struct Load {
    pub rows: usize,
    pub entries: usize,
    pub picks: usize,
    /// Whether an entry takes a token of the step before.
    pub is_chained: bool,
    /// By cache group.
    pub attention: Vec<[Grid; 3]>,
}

pub struct Launch {
    pub call: Call<Held>,
    pub grid: Box<dyn Fn(&Load) -> Grid + Send + Sync>,
}

#[derive(Debug, Clone, Copy)]
pub struct Setting {
    pub abilities: Abilities,
    /// The most in a step.
    pub rows: usize,
    pub kv_type: Element,
    pub deterministic: bool,
}

pub struct Design {
    pub setting: Setting,
    pub layout: Layout,
    pub launches: Vec<Launch>,
    /// The first of those that need the picks.
    pub ending: usize,
    /// By cache group. A recurrent one has none.
    pub variants: Vec<Option<Variant>>,
    /// In bytes, of all but the vectors, the sheets and the caches.
    pub sizes: HashMap<Held, usize>,
    pub vectors: Vec<Vec<u32>>,
    pub sheets: Vec<Sheet>,
    strides: [usize; Buffer::ALL.len()],
}

impl Design {
    pub fn new(program: &Program, setting: Setting) -> Self {
        let mut design = Self {
            setting,
            layout: Layout::new(program),
            launches: Vec::new(),
            ending: 0,
            variants: vec![None; program.groups.len()],
            sizes: HashMap::new(),
            vectors: Vec::new(),
            sheets: Vec::new(),
            strides: Buffer::ALL.map(|buffer| program.width(buffer).next_multiple_of(4)),
        };
        for buffer in Buffer::ALL {
            design.need(Held::Rows(buffer), setting.rows * design.stride(buffer));
        }
        design.need(Held::Step, design.layout.words(setting.rows));
        design.need(Held::Results, 0);
        for (index, op) in program.ops.iter().enumerate() {
            match op {
                Op::Embed(op) => design.embed(op, index == 0),
                Op::Linear(op) => design.linear(op),
                Op::Normalise(op) => design.normalise(op),
                Op::PerHead(op) => design.per_head(op),
                Op::Experts(op) => design.experts(op, program.hidden_size),
                Op::RopeAndStore(op) => design.rope_and_store(op, program),
                Op::Attend(op) => design.attend(op, program),
                Op::Recur(op) => design.recur(op, program),
                Op::Head(_) | Op::Pool(_) => {}
            }
        }
        design.ending = design.launches.len();
        program.head().into_iter().for_each(|head| design.head(head));
        program.pool().into_iter().for_each(|pool| design.pool(pool, program.hidden_size));
        design
    }

    /// In numbers. It is whole quads.
    pub fn stride(&self, buffer: Buffer) -> usize {
        self.strides[buffer as usize]
    }

    /// Makes a buffer hold at least this many numbers.
    pub fn need(&mut self, held: Held, numbers: usize) -> Held {
        let bytes = self.sizes.entry(held).or_default();
        *bytes = (4 * numbers).max(*bytes);
        held
    }

    pub fn vector<T: bytemuck::Pod>(&mut self, numbers: &[T]) -> Held {
        self.vectors.push(bytemuck::cast_slice(numbers).into());
        Held::Vector(self.vectors.len() - 1)
    }

    /// A shader that lacks it reads no vector, so any buffer that is only read will do.
    pub fn optional<T: bytemuck::Pod>(&mut self, numbers: Option<&[T]>) -> Held {
        numbers.map_or(Held::Step, |numbers| self.vector(numbers))
    }

    pub fn launch(
        &mut self,
        call: Call<Held>,
        grid: impl Fn(&Load) -> Grid + Send + Sync + 'static,
    ) {
        self.launches.push(Launch { call, grid: Box::new(grid) });
    }

    /// Of all buffers but the sheets and the caches.
    pub fn buffer_bytes(&self) -> usize {
        self.sizes.values().sum::<usize>()
            + self.vectors.iter().map(|own| 4 * own.len()).sum::<usize>()
    }
}
