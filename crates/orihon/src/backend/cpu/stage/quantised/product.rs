//! The kernel. `Q` makes the format a constant, so all about it is settled when compiled.
//!
//! Each group of a panel is unpacked once, and then meets all rows of the job.

use super::super::prepared::{Job, STRIP, Sums};
use super::super::simd::{LANES, Simd, WithDots};
use super::activations::{Chunk, MAX_PAIR};
use super::layout::{Layout, STEPS, VECTOR_BYTES};
use crate::ops::quant::{Field, Levels, Quant};

/// Rows that share each load of the codes, and whose sums hide each other's latency.
const TILE_ROWS: usize = 4;

type RowSums = [[f32; LANES]; STRIP];

pub fn multiply<S: Simd, const Q: usize>(simd: S, job: &Job, sums: &mut Sums) {
    struct Work<'a, const Q: usize>(&'a Job<'a>, &'a mut Sums);
    impl<const Q: usize> WithDots for Work<'_, Q> {
        fn run<S: Simd>(self, simd: S) {
            multiply_on::<S, Q>(simd, self.0, self.1);
        }
    }
    simd.for_dots(Work::<Q>(job, sums));
}

fn multiply_on<S: Simd, const Q: usize>(simd: S, job: &Job, sums: &mut Sums) {
    let (inputs, sums) = (job.chunks(), &mut sums[..job.rows.len()]);
    for (index, panel) in job.panels.iter().enumerate() {
        match sums {
            // With the count a constant, the codes and the sums stay in registers.
            [only] => simd.enable(
                #[inline(always)]
                || {
                    let mut sums = [RowSums::default()];
                    Kernel::<Q>::panel(simd, panel, inputs, &mut sums, 0);
                    only[index] = sums[0][0];
                },
            ),
            _ => simd.enable(
                #[inline(always)]
                || Kernel::<Q>::panel(simd, panel, inputs, sums, index % STRIP),
            ),
        }
    }
}

struct Kernel<const Q: usize>;

/// One group of sixteen rows of weights: `scale * code + offset`.
struct Unpacked<S: Simd> {
    /// Only the group's own steps are set.
    codes: [S::Bytes; STEPS],
    scale: S::Floats,
    offset: S::Floats,
}

impl<const Q: usize> Kernel<Q> {
    const LAYOUT: Layout = Layout::of(Quant::ALL[Q]);
    /// Products take each level less the lowest, and make up for that with the inputs' sum.
    const LOWEST: i32 = Self::LAYOUT.format.level_range().0;
    const SPAN: usize = (Self::LAYOUT.format.level_range().1 - Self::LOWEST) as usize;
    const GROUP_STEPS: usize = STEPS / Self::LAYOUT.groups;
    const SHORT: bool = Self::GROUP_STEPS * Self::SPAN * MAX_PAIR <= i16::MAX as usize;

    /// Sets `sums[row][index]` to the product of each row with the panel.
    #[inline(always)]
    fn panel<S: Simd>(simd: S, panel: &[u8], inputs: &[Chunk], sums: &mut [RowSums], index: usize) {
        let Layout { format, header, chunk, block, groups, .. } = Self::LAYOUT;
        sums.iter_mut().for_each(|row| row[index] = [0.0; LANES]);
        let mut rest = inputs;
        for block in panel.chunks_exact(block) {
            simd.prefetch(block.as_ptr().wrapping_add(S::PREFETCH_BYTES));
            let scale = match format.scale_is_bf16() {
                true => simd.load_bf16(&read(block, 0)),
                false => simd.load_f16(&read(block, 0)),
            };
            let offset = if format.offset.is_some() {
                simd.load_f16(&read(block, 2 * LANES))
            } else {
                scale
            };
            for chunk in block[header..].chunks_exact(chunk) {
                for line in (0..Self::LAYOUT.chunk).step_by(64) {
                    simd.prefetch(chunk.as_ptr().wrapping_add(S::PREFETCH_BYTES + line));
                }
                let inputs;
                (inputs, rest) = rest.split_at(sums.len());
                Self::group::<S, 0>(
                    simd,
                    Self::unpack::<S, 0>(simd, chunk, scale, offset),
                    inputs,
                    sums,
                    index,
                );
                if groups == 2 {
                    Self::group::<S, 1>(
                        simd,
                        Self::unpack::<S, 1>(simd, chunk, scale, offset),
                        inputs,
                        sums,
                        index,
                    );
                }
            }
        }
    }

    /// Group `G` of a chunk, given its block's scale and offset.
    #[inline(always)]
    fn unpack<S: Simd, const G: usize>(
        simd: S,
        chunk: &[u8],
        mut scale: S::Floats,
        mut offset: S::Floats,
    ) -> Unpacked<S> {
        let Layout { format, offsets, .. } = Self::LAYOUT;
        if format.groups.is_some() {
            scale = simd.mul(scale, simd.load_i8(bytes_at(chunk, G * LANES)));
            if format.offset.is_some() {
                offset = simd.mul(offset, simd.load_i8(bytes_at(chunk, offsets + G * LANES)));
            }
        }
        let lowest =
            simd.splat((Self::LOWEST + if Self::is_flipped::<S>() { 128 } else { 0 }) as f32);
        let offset = match format.offset {
            Some(_) if Self::LOWEST == 0 && !Self::is_flipped::<S>() => offset,
            Some(_) => simd.mul_add(scale, lowest, offset),
            None => simd.mul(scale, lowest),
        };
        // Written out, since shifts are only cheap by constants. Unused steps cost nothing.
        macro_rules! steps {
            ($($step:literal)*) => { [$(Self::codes(simd, chunk, $step)),*] };
        }
        Unpacked { codes: steps!(0 1 2 3 4 5 6 7), scale, offset }
    }

    /// Whether codes are lowered by 128, to fit an instruction that takes them signed.
    const fn is_flipped<S: Simd>() -> bool {
        S::SIGNED_CODES && Self::SPAN > 127
    }

    /// One step's levels less the lowest.
    #[inline(always)]
    fn codes<S: Simd>(simd: S, chunk: &[u8], step: usize) -> S::Bytes {
        let Layout { format, codes: low, high_bits, .. } = Self::LAYOUT;
        let mut codes = extract(simd, chunk, low, step, 0);
        if let Some(high) = high_bits {
            codes = simd.xor(codes, extract(simd, chunk, high, step, low.bits));
        }
        if let Levels::Table(table) = format.levels {
            codes = simd.look_up(table.map(|level| (i32::from(level) - Self::LOWEST) as u8), codes);
        }
        if Self::is_flipped::<S>() {
            simd.xor(codes, simd.load_bytes(&[0x80; VECTOR_BYTES]))
        } else {
            codes
        }
    }

    #[inline(always)]
    fn group<S: Simd, const G: usize>(
        simd: S,
        weights: Unpacked<S>,
        inputs: &[Chunk],
        sums: &mut [RowSums],
        index: usize,
    ) {
        let (inputs, last_inputs) = inputs.as_chunks();
        let (sums, last_sums) = sums.as_chunks_mut();
        for (inputs, sums) in inputs.iter().zip(sums) {
            Self::tile::<S, G, TILE_ROWS>(simd, &weights, inputs, sums, index);
        }
        for (input, sums) in last_inputs.as_chunks().0.iter().zip(last_sums.as_chunks_mut().0) {
            Self::tile::<S, G, 1>(simd, &weights, input, sums, index);
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const G: usize, const M: usize>(
        simd: S,
        weights: &Unpacked<S>,
        inputs: &[Chunk; M],
        sums: &mut [RowSums; M],
        index: usize,
    ) {
        let mut dots = [simd.no_dots(); M];
        macro_rules! steps {
            ($($step:literal)*) => {
                $(if const { $step / Self::GROUP_STEPS == G } {
                    for (dots, input) in dots.iter_mut().zip(inputs) {
                        let (codes, four) = (weights.codes[$step], input.codes[$step]);
                        *dots = simd.dot(*dots, codes, four, Self::SHORT);
                    }
                })*
            };
        }
        steps!(0 1 2 3 4 5 6 7);
        for ((sums, dots), input) in sums.iter_mut().zip(dots).zip(inputs) {
            let total = simd.splat(input.sums[if Self::LAYOUT.groups == 1 { 2 } else { G }]);
            let shifted = simd.mul_add(weights.offset, total, simd.load(&sums[index]));
            let scale = simd.mul(weights.scale, simd.splat(input.scale));
            sums[index] =
                simd.to_array(simd.mul_add(simd.dots_to_floats(dots, Self::SHORT), scale, shifted));
        }
    }
}

#[inline(always)]
fn extract<S: Simd>(simd: S, chunk: &[u8], field: Field, step: usize, to: usize) -> S::Bytes {
    let (start, from) = field.place(step);
    let vector = chunk[start..].first_chunk().expect("a chunk holds its codes");
    simd.bit_field(simd.load_bytes(vector), from, field.bits, to)
}

#[inline(always)]
fn read<T: bytemuck::Pod>(bytes: &[u8], at: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[at..][..size_of::<T>()])
}

/// A copy would be taken apart into bytes, and put together again one at a time.
#[inline(always)]
fn bytes_at(chunk: &[u8], at: usize) -> &[i8; LANES] {
    bytemuck::from_bytes(&chunk[at..][..LANES])
}
