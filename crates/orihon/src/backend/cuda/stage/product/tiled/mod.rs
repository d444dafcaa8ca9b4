//! Sizes and launches `multiply.cu`.

use std::sync::Arc;

use super::{EPILOGUES, FUSED_ROWS, Flavour, Inputs, Matrix, Results, Storage};
use crate::Result;
use crate::backend::cuda::Target;
use crate::backend::cuda::hopper::{SHARED_BYTES, TILES, WGMMA};
use crate::backend::cuda::kernel::{Kernel, Kernels, Spec};
use crate::device::cuda::{Address, Axis, Stream, TensorMap};
use crate::ops::attention::DataType;

pub const PANEL_BYTES: usize = 128;
/// Two blocks of this size share a multiprocessor, so a product can start beside the one before.
const HALF_SHARED_BYTES: usize = 110 << 10;
const STAGE_BYTES: usize = 24 << 10;
const SOURCES: [&str; 3] =
    [include_str!("copies.cuh"), include_str!("sums.cuh"), include_str!("multiply.cu")];

const TILE_SIZES: [Tile; 9] = [
    Tile::new(32, 32, 1),
    Tile::new(32, 64, 1),
    Tile::new(64, 64, 1),
    Tile::new(64, 128, 1),
    Tile::new(128, 64, 1),
    Tile::new(128, 128, 1),
    Tile::new(128, 128, 2),
    Tile::new(128, 192, 2),
    Tile::new(128, 256, 2),
];

#[derive(Debug, Clone, Copy, PartialEq)]
struct Tile {
    rows: usize,
    columns: usize,
    /// The blocks that share their weights.
    cluster: usize,
}

#[repr(C)]
struct Arguments {
    inputs: TensorMap,
    weights: TensorMap,
    results: Results,
    input_scales: Address,
    weight_scales: Address,
    panels: u32,
    box_rows: u32,
    row_tiles: u32,
    column_tiles: u32,
}

/// The kernels for one flavour.
pub struct Tiled {
    kernels: Vec<(Tile, Arc<Kernel>)>,
    multiprocessors: usize,
}

impl Tile {
    const fn new(rows: usize, columns: usize, cluster: usize) -> Self {
        Self { rows, columns, cluster }
    }

    /// A second set of sums leaves no registers for the widest.
    fn all_for(flavour: Flavour) -> Vec<Self> {
        let widest =
            if flavour.storage == (Storage::Fp8 { panel_scales: true }) { 128 } else { 256 };
        match flavour.grouped {
            true => vec![Self::new(32, 64, 1), Self::new(64, 128, 1), Self::new(128, widest, 1)],
            false => TILE_SIZES.into_iter().filter(|tile| tile.columns <= widest).collect(),
        }
    }

    /// Only the highest tiles come in several rows, and only the lowest can fuse.
    fn takes(self, rows: usize) -> bool {
        (rows <= self.rows || self.rows == 128) && (self.rows <= FUSED_ROWS) == (rows <= FUSED_ROWS)
    }

    fn consumers(self) -> usize {
        self.rows.div_ceil(64)
    }

    fn spec(self, Flavour { storage, curve, grouped }: Flavour, format: DataType) -> Spec {
        let panel = (self.rows + self.columns) * PANEL_BYTES;
        let depth = 1 << (STAGE_BYTES / panel).max(1).ilog2();
        let room = if self.consumers() == 1 { HALF_SHARED_BYTES } else { SHARED_BYTES };
        // The barriers are aligned as the tiles are.
        let stages = (room - 1024) / (depth * panel);
        let sources = [&EPILOGUES[..], &[TILES, WGMMA], &SOURCES].concat();
        Spec::new(&sources, "multiply_tiles", 128 * self.consumers() + 64)
            .format("FORMAT", format)
            .format("OPERAND", if storage == Storage::Wide { format } else { DataType::Fp8 })
            .define("PANEL_SCALES", storage == Storage::Fp8 { panel_scales: true })
            .define("CURVE", curve as i32)
            .define("GROUPED", grouped)
            .define("FUSES", self.rows <= FUSED_ROWS && !grouped)
            .define("TILE_ROWS", self.rows)
            .define("TILE_COLUMNS", self.columns)
            .define("CLUSTER", self.cluster)
            .define("DEPTH", depth)
            .define("STAGES", stages)
            .shared(stages * depth * panel + 1024)
            .early()
    }

    /// By rows, counting a cluster's as one, and by columns.
    fn counts(self, results: &Results) -> [usize; 2] {
        let columns = self.columns / results.epilogue.factors();
        [results.parts(self.rows * self.cluster), (results.width as usize).div_ceil(columns)]
    }

    /// The tiles of each block, and the fewest blocks that need no more.
    fn rounds_and_blocks(self, results: &Results, multiprocessors: usize) -> (usize, usize) {
        let tiles: usize = self.counts(results).iter().product();
        let rounds = tiles.div_ceil(multiprocessors / self.cluster);
        (rounds, tiles.div_ceil(rounds) * self.cluster)
    }

    /// About the cycles for each panel of the width: of the tensor cores, of a multiprocessor's
    /// reads or of the L2 cache's, whichever are most. The last also slow the others a little.
    fn cost(self, results: &Results, multiprocessors: usize) -> usize {
        let (rounds, blocks) = self.rounds_and_blocks(results, multiprocessors);
        let rows = self.rows.min(results.rows as usize);
        let products = self.consumers() * (2 * self.columns).max(64 + self.columns);
        let reads = (rows + self.columns) * PANEL_BYTES / 48;
        let cache = blocks * (rows + self.columns / self.cluster) * PANEL_BYTES / 4250;
        rounds * (products.max(reads).max(cache) + cache / 16)
    }
}

impl Tiled {
    pub const SEGMENT_ROWS: usize = 128;

    /// `format` is that of the activations.
    pub fn specs(flavour: Flavour, format: DataType) -> impl Iterator<Item = Spec> {
        Tile::all_for(flavour).into_iter().map(move |tile| tile.spec(flavour, format))
    }

    pub fn new(kernels: &Kernels, target: Target, flavour: Flavour, format: DataType) -> Self {
        let loaded = Self::specs(flavour, format).map(|spec| kernels.get(&spec));
        let kernels = Tile::all_for(flavour).into_iter().zip(loaded).collect();
        Self { kernels, multiprocessors: target.multiprocessors }
    }

    /// Unless the weights are `constant`, it waits for the kernel before it to read them.
    ///
    /// # Safety
    /// The addresses lead to tensors of these sizes until the stream has run the product. Inputs of
    /// more than [`FUSED_ROWS`] can be read up to the next multiple of 256 rows.
    pub unsafe fn multiply(
        &self,
        stream: &Stream,
        (matrix, constant): (&Matrix, bool),
        inputs: Inputs,
        results: Results,
    ) -> Result<()> {
        let cost = |(tile, _): &&(Tile, _)| tile.cost(&results, self.multiprocessors);
        let fits = |(tile, _): &&(Tile, _)| tile.takes(results.rows as usize);
        let best = match results.is_grouped() {
            true => self.kernels.iter().find(|(tile, _)| tile.rows >= results.part_rows()),
            false => self.kernels.iter().filter(fits).min_by_key(cost),
        };
        let best = best.expect("there are tiles");
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, best, (matrix, constant), inputs, results) }
    }

    unsafe fn launch(
        &self,
        stream: &Stream,
        (tile, kernel): &(Tile, Arc<Kernel>),
        (matrix, constant): (&Matrix, bool),
        inputs: Inputs,
        results: Results,
    ) -> Result<()> {
        let row_bytes = matrix.width * if matrix.storage == Storage::Wide { 2 } else { 1 };
        let map = |start, [rows, parts, heads]: [usize; 3], extent| {
            let lengths = [(rows, 1), (parts, rows), (heads, parts * rows)];
            let axes = lengths.map(|(length, rows)| Axis { length, stride: rows * row_bytes });
            TensorMap::new(start, row_bytes / 2, axes, extent)
        };
        let (span, factors) = (results.span as usize, results.epilogue.factors());
        let extent = match factors {
            1 => [tile.columns / tile.cluster, 1],
            _ => [tile.columns / 2, 2 / tile.cluster],
        };
        let weights = map(matrix.start, [span, factors, matrix.height / factors / span], extent);
        // The whole card fills only five rows beyond a tensor with zeros in a nanosecond, which
        // would hold up the weights. So no box of inputs leaves its map.
        let counts = tile.counts(&results);
        let (rows, box_rows, blocks) = if results.is_grouped() {
            // Only the device knows how many of the segments are in use.
            let resident = self.multiprocessors * (3 - tile.consumers());
            let blocks = resident.min(counts[0] * counts[1]);
            (results.rows as usize, results.segments.filled as usize, blocks)
        } else {
            let (_, blocks) = tile.rounds_and_blocks(&results, self.multiprocessors);
            (counts[0] * tile.cluster * tile.rows, tile.rows.min(results.rows as usize), blocks)
        };
        let [row_tiles, column_tiles] = counts.map(|count| count as u32);
        let arguments = Arguments {
            inputs: map(inputs.start, [rows, 1, 1], [box_rows, 1])?,
            weights: weights?,
            results,
            input_scales: inputs.scales,
            weight_scales: matrix.scales,
            panels: row_bytes.div_ceil(PANEL_BYTES) as u32,
            box_rows: box_rows as u32,
            row_tiles,
            column_tiles,
        };
        // SAFETY: the caller's promise. Boxes are cut to their tensors.
        unsafe { kernel.launch_as(constant, stream, [blocks, 1], &arguments) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::probe::Installation;
    use crate::backend::cuda::stage::open_in;
    use crate::backend::cuda::stage::product::{Curve, Epilogue};
    use crate::ops::{fp8, random};

    /// The conformance suite's small products reach only some of the tiles.
    #[test]
    #[ignore = "needs an NVIDIA H100 or H200"]
    fn cuda_tiles_of_every_size_give_the_same_bits() {
        const HEIGHT: usize = 2 * 1096;
        const WIDTH: usize = 1168;
        const ROWS: usize = 2100;
        let cuda = open_in(&Installation::find().unwrap(), 0, 1, true).unwrap();
        let (_entered, stream) = (cuda.gpu.enter().unwrap(), Stream::new(&cuda.gpu).unwrap());
        let numbers = |seed, count| (0..count as u64).map(move |index| random::bell(seed, index));
        let floats = stream.buffer_of(&Vec::from_iter(numbers(0, 10 * HEIGHT))).unwrap();
        let in_fp8 = [false, true].map(|panel_scales| Storage::Fp8 { panel_scales });
        for storage in [Storage::Wide, in_fp8[0], in_fp8[1]] {
            let flavour = Flavour { storage, curve: Curve::Silu, grouped: false };
            cuda.kernels.load(&Vec::from_iter(Tiled::specs(flavour, DataType::Bf16))).unwrap();
            let tiled = Tiled::new(&cuda.kernels, cuda.target, flavour, DataType::Bf16);
            let [weights, inputs] = [HEIGHT, ROWS.next_multiple_of(256)].map(|rows| {
                let values = numbers(rows as u64, rows * WIDTH);
                let wide = values.clone().flat_map(|x| half::bf16::from_f32(x).to_le_bytes());
                let bytes: Vec<_> = match storage {
                    Storage::Wide => wide.collect(),
                    _ => values.map(fp8::encode).collect(),
                };
                stream.buffer_of(&bytes).unwrap()
            });
            let (start, scales) = (weights.address(), floats.address());
            let matrix = Matrix { storage, start, scales, height: HEIGHT, width: WIDTH };
            for epilogue in [
                Epilogue::Store,
                Epilogue::Activate,
                Epilogue::Gate,
                Epilogue::Add,
                Epilogue::StoreF32,
            ] {
                let width = HEIGHT / epilogue.factors();
                let stride = width * epilogue.bytes();
                let product = |sized, rows: usize| {
                    // One more row shows a write beyond the last.
                    let output = stream.buffer_of(&vec![0x3cu8; (rows + 1) * stride]).unwrap();
                    let results = Results::new(output.address(), [rows, width], epilogue);
                    let results = Results { bias: scales, ..results };
                    let inputs = Inputs { start: inputs.address(), scales };
                    // SAFETY: the buffers have these sizes, and outlive the read.
                    unsafe { tiled.launch(&stream, sized, (&matrix, true), inputs, results) }
                        .unwrap();
                    let mut bytes = stream.read::<u8>(&output).unwrap();
                    assert!(bytes.split_off(rows * stride).iter().all(|&byte| byte == 0x3c));
                    assert!(bytes.chunks(16).all(|piece| piece != [0x3c; 16]));
                    bytes
                };
                let whole = product(tiled.kernels.last().unwrap(), ROWS);
                for sized @ (tile, _) in &tiled.kernels {
                    let own = product(sized, if tile.takes(ROWS) { ROWS } else { tile.rows - 1 });
                    assert!(whole.starts_with(&own), "{storage:?}, {epilogue:?}, {tile:?}");
                }
            }
        }
    }
}
