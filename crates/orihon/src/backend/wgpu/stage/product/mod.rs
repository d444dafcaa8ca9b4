//! Products of rows and matrices: plain ones, one for each head, and those of experts.

mod packing;
mod sheets;

pub use packing::PANEL_ROWS;
pub use sheets::{Piece, Sheet, Strip};

use super::design::{Design, Held, Load};
use super::head::picks_in_round;
use super::inputs::{ROUNDS_AT, ROWS_AT};
use crate::backend::wgpu::call::{Call, NONE};
use crate::ops::{Activation, Buffer, Element, Epilogue};

const THREADS: usize = 256;
const SEGMENTS: &str = include_str!("segments.wgsl");
const SCALING: &str = include_str!("scaling.wgsl");
const TILED: &str = include_str!("tiled.wgsl");
const TILE_COLUMNS: usize = 128;
/// Up to this many rows for each matrix, streaming the weights again beats a tile that is mostly empty.
const STREAMED_ROWS: usize = 16;

/// Which kernel runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    One,
    Few,
    Tiled,
}

/// The rows that something is done to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    Step,
    /// Those of this round of the head.
    Picked(usize),
    /// Each row of the step goes to `chosen` of `experts`.
    Routed {
        chosen: usize,
        experts: usize,
    },
}

/// A matrix of f32.
#[derive(Debug, Clone, Copy)]
pub struct Operand {
    pub held: Held,
    pub stride: usize,
    /// The columns from one head to the next, if each has its own matrix.
    pub step: usize,
}

#[derive(Debug, Clone, Copy)]
pub enum Ending {
    /// With a gate, the output already holds what that multiplies.
    Of(Epilogue),
    Softcap(f32),
}

pub struct Product {
    pub rows: Rows,
    pub input: Operand,
    /// How many rows of the output come from one of the input.
    pub input_sharing: usize,
    pub output: Operand,
    pub pieces: Vec<Piece>,
    /// By matrix.
    pub bias: Option<Vec<f32>>,
    pub ending: Ending,
    /// Whether rounding the input would change which experts are chosen.
    pub is_delicate: bool,
}

impl Way {
    pub fn rows(self) -> usize {
        match self {
            Self::One => 1,
            Self::Few => 4,
            Self::Tiled => 64,
        }
    }
}

impl Rows {
    pub fn count(self, load: &Load) -> usize {
        match self {
            Self::Step => load.rows,
            Self::Picked(round) => picks_in_round(load.picks, round),
            Self::Routed { chosen, .. } => load.rows * chosen,
        }
    }

    /// An output's sum has one order only within one kernel.
    pub fn way(self, load: &Load, deterministic: bool) -> Way {
        let matrices = if let Self::Routed { experts, .. } = self { experts } else { 1 };
        match self.count(load) {
            _ if deterministic => Way::Few,
            count if count == 1 || load.rows == 1 => Way::One,
            count if count <= STREAMED_ROWS * matrices => Way::Few,
            _ => Way::Tiled,
        }
    }

    /// At most.
    pub fn segments(self, load: &Load, way: Way) -> usize {
        match (self, self.count(load)) {
            (Self::Routed { experts, .. }, count) => count.min(count / way.rows() + experts),
            (_, count) => count.div_ceil(way.rows()),
        }
    }
}

impl Operand {
    pub fn new(held: Held, stride: usize) -> Self {
        Self { held, stride, step: 0 }
    }
}

impl Product {
    pub fn new(rows: Rows, [input, output]: [Operand; 2], pieces: Vec<Piece>) -> Self {
        let (bias, ending) = (None, Ending::Of(Epilogue::Store));
        Self { rows, input, input_sharing: 1, output, pieces, bias, ending, is_delicate: false }
    }
}

impl Ending {
    /// As in `segments.wgsl`: the epilogue, the activation and its limit.
    fn codes(self) -> (usize, usize, f32) {
        let epilogue = match self {
            Self::Of(epilogue) => epilogue,
            Self::Softcap(cap) => return (2, 4, cap),
        };
        let (activation, limit) = match epilogue.activation() {
            None | Some(Activation::Silu) => (0, 0.0),
            Some(Activation::Gelu) => (1, 0.0),
            Some(Activation::TanhGelu) => (2, 0.0),
            Some(Activation::Clamped(limit)) => (3, limit),
        };
        let kind = match epilogue {
            Epilogue::Store => 0,
            Epilogue::Add => 1,
            Epilogue::Activate(_) => 2,
            Epilogue::Gate(_) => 3,
            Epilogue::GateLayerInput(..) => 4,
        };
        (kind, activation, limit)
    }
}

impl Design {
    pub fn operand(&self, buffer: Buffer) -> Operand {
        Operand::new(Held::Rows(buffer), self.stride(buffer))
    }

    pub fn ways(&self) -> &'static [Way] {
        if self.setting.deterministic { &[Way::Few] } else { &[Way::One, Way::Few, Way::Tiled] }
    }

    /// Where the segments of [`Held::Routes`] are counted.
    pub fn segments_at(&self, chosen: usize) -> usize {
        self.setting.rows * chosen
    }

    pub fn multiply(&mut self, product: Product) {
        let (rows, deterministic) = (product.rows, self.setting.deterministic);
        let may_round = self.setting.abilities.f16 && !deterministic && !product.is_delicate;
        let rounds = |piece: &Piece| may_round && piece.packing.element != Element::F32;
        if product.pieces.iter().any(rounds) {
            self.find_peaks(&product);
        }
        let biases = self.optional(product.bias.as_deref());
        for piece in &product.pieces {
            for &way in self.ways() {
                let call = self.kernel(piece, way, rounds(piece)).bind([("biases", biases)]);
                let columns = if way == Way::Tiled { TILE_COLUMNS } else { PANEL_ROWS };
                let is_routed = matches!(rows, Rows::Routed { .. });
                let depth = if is_routed { 1 } else { piece.matrices.len() };
                let across = piece.height.div_ceil(columns);
                self.launch(self.describe(call, &product, piece), move |load| {
                    let runs = rows.way(load, deterministic) == way;
                    [if runs { rows.segments(load, way) } else { 0 }, across, depth]
                });
            }
        }
    }

    fn find_peaks(&mut self, product: &Product) {
        let Product { rows, input, input_sharing, .. } = *product;
        let last = product
            .pieces
            .iter()
            .map(|own| (own.matrices.end - 1) * input.step + own.packing.columns);
        let most =
            rows.count(&Load { rows: self.setting.rows, picks: usize::MAX, ..Load::default() });
        let call = Call::new("peaks", &[include_str!("peaks.wgsl")], THREADS)
            .numbers([("quads", last.max().unwrap_or(0) / 4), ("stride", input.stride / 4)])
            .bind([("input", input.held), ("peaks", self.need(Held::Peaks, most))]);
        self.launch(call, move |load| {
            let is_tiled = rows.way(load, false) == Way::Tiled;
            [rows.count(load) / input_sharing, is_tiled.into(), 1]
        });
    }

    fn kernel(&self, piece: &Piece, way: Way, rounds: bool) -> Call<Held> {
        // More threads keep more reads in flight, if the rows are long enough to give each a unit.
        let is_wide = self.setting.abilities.wide_groups && piece.packing.columns >= 1024;
        let threads = if is_wide && way != Way::Tiled { 2 * THREADS } else { THREADS };
        let start = |name, files: &[_]| piece.packing.call((name, files, threads), piece.sheet);
        let call = match (way, self.setting.abilities.matrices.filter(|_| rounds)) {
            (Way::Tiled, Some(matrices)) => {
                let (side, across) = (matrices.side, TILE_COLUMNS / matrices.teams / matrices.side);
                let types = if side == 8 { MATRICES_OF_8 } else { MATRICES_OF_16 };
                start("matrices", &[include_str!("matrices.wgsl"), types, SCALING, SEGMENTS])
                    .constant("SIDE", side)
                    .constant("TEAMS", matrices.teams)
                    .constant("ACROSS", across)
                    .constant("SUMS", across * way.rows() / side)
                    .bind([("peaks", Held::Peaks)])
            }
            (Way::Tiled, None) if rounds => {
                start("tiled in f16", &[TILES_OF_F16, TILED, SCALING, SEGMENTS])
                    .bind([("peaks", Held::Peaks)])
            }
            (Way::Tiled, None) => start("tiled", &[TILES_OF_F32, TILED, SEGMENTS]),
            _ => start("stream", &[include_str!("stream.wgsl"), SEGMENTS]),
        };
        call.constant("ROWS", way.rows())
            .flag("IS_RAGGED", !piece.packing.columns.is_multiple_of(32))
    }

    fn describe(&self, call: Call<Held>, product: &Product, piece: &Piece) -> Call<Held> {
        let Product { input, output, ending, .. } = *product;
        let (routes, count_at) = match product.rows {
            Rows::Step => (Held::Step, ROWS_AT),
            Rows::Picked(round) => (Held::Step, ROUNDS_AT + round),
            Rows::Routed { chosen, .. } => (Held::Routes, self.segments_at(chosen)),
        };
        let (layer_inputs, layer_start) = match ending {
            Ending::Of(Epilogue::GateLayerInput(_, start)) => (Held::Rows(Buffer::PerLayer), start),
            _ => (Held::Step, 0),
        };
        let matrices = product.pieces.iter().map(|own| own.matrices.end).max().unwrap_or(1);
        let bias_step = product.bias.as_ref().map_or(NONE as usize, |bias| bias.len() / matrices);
        let (epilogue, activation, limit) = ending.codes();
        call.numbers([
            ("quads", piece.packing.columns / 4),
            ("height", piece.height),
            ("first_column", piece.first_row),
            ("first_matrix", piece.matrices.start),
            ("matrices", piece.matrices.len()),
            ("is_routed", (routes == Held::Routes).into()),
            ("count_at", count_at),
            ("input_sharing", product.input_sharing),
            ("input_stride", input.stride / 4),
            ("input_step", input.step / 4),
            ("output_stride", output.stride),
            ("output_step", output.step),
            ("bias_step", bias_step),
            ("layer_stride", self.stride(Buffer::PerLayer)),
            ("layer_start", layer_start),
            ("epilogue", epilogue),
            ("activation", activation),
        ])
        .float("limit", limit)
        .bind([("input", input.held), ("output", output.held)])
        .bind([("layer_inputs", layer_inputs), ("routes", routes)])
    }
}

const TILES_OF_F16: &str = "enable f16;\nalias Quad = vec4h;\n";
const TILES_OF_F32: &str =
    "alias Quad = vec4f;\nfn scale_of(segment: Segment, index: u32) -> f32 { return 1.0; }\n";
const MATRICES_OF_8: &str = "alias Inputs = coop_mat8x8<f16, A>;\n\
    alias Weights = coop_mat8x8<f16, B>;\nalias Sums = coop_mat8x8<f32, C>;\n";
const MATRICES_OF_16: &str = "alias Inputs = coop_mat16x16<f16, A>;\n\
    alias Weights = coop_mat16x16<f16, B>;\nalias Sums = coop_mat16x16<f32, C>;\n";
