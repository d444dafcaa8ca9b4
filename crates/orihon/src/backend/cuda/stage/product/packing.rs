//! Lays out quantised weights as `packing.cuh` reads them. The codes keep their bits, and each
//! group's scale and offset become 16-bit numbers.

use half::{bf16, f16};

use crate::backend::cuda::kernel::Spec;
use crate::ops::quant::{Block, Format, Levels, Quant, Specialise};

pub const BAND_ROWS: usize = 16;
const CHUNK_COLUMNS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Packing(pub Quant);

/// One row of a chunk. The columns beyond a matrix have no scale.
#[derive(Clone, Copy)]
struct Piece {
    codes: [u8; CHUNK_COLUMNS],
    /// The scale and the offset of each group.
    lines: [[u16; 2]; CHUNK_COLUMNS / 16],
}

impl Packing {
    const fn format(self) -> &'static Format {
        self.0.format()
    }

    /// The columns that share a scale.
    const fn group(self) -> usize {
        let Format { groups, group, values, .. } = *self.format();
        if groups.is_none() && values.is_multiple_of(CHUNK_COLUMNS) { CHUNK_COLUMNS } else { group }
    }

    /// The code that counts as zero. An offset near zero loses least when it is rounded.
    const fn centre(self) -> i32 {
        match (self.format().levels, self.format().offset) {
            (Levels::Table(_), _) => 0,
            (_, Some(_)) => 1 << (self.format().code_bits() - 1),
            (_, None) => -self.format().level(0),
        }
    }

    /// Of a group's scale and offset.
    const fn line_bytes(self) -> usize {
        if self.format().offset.is_some() { 4 } else { 2 }
    }

    pub const fn chunk_bytes(self) -> usize {
        let codes = CHUNK_COLUMNS * self.format().code_bits() / 8;
        BAND_ROWS * (codes + CHUNK_COLUMNS / self.group() * self.line_bytes())
    }

    /// In one band.
    pub fn chunks(width: usize) -> usize {
        width.div_ceil(CHUNK_COLUMNS)
    }

    pub fn bytes(self, height: usize, width: usize) -> usize {
        height.div_ceil(BAND_ROWS) * Self::chunks(width) * self.chunk_bytes()
    }

    /// Adds the constants of `packing.cuh`.
    pub fn specialise(self, spec: Spec) -> Spec {
        let format = self.format();
        let spec = (spec.define("LOW_BITS", format.codes.bits))
            .define("HIGH_BITS", format.high_bit_count())
            .define("GROUP", self.group())
            .define("OFFSETS", format.offset.is_some())
            .define("CENTRE", self.centre());
        let Levels::Table(levels) = format.levels else { return spec };
        let [start, end] = bytemuck::cast::<_, [u64; 2]>(levels).map(|eight| format!("{eight}ull"));
        spec.define("TABLE", start).define("TABLE_END", end)
    }

    /// Turns whole bands of `stored` rows into `packed`. The last band may lack some rows.
    pub fn pack(self, stored: &[u8], width: usize, packed: &mut [u8]) {
        struct Pack<'a>(&'a [u8], usize, &'a mut [u8]);
        impl Specialise for Pack<'_> {
            type Output = ();
            fn run<const Q: usize>(self) {
                const { Packing(Quant::ALL[Q]) }.pack_rows(self.0, self.1, self.2);
            }
        }
        self.0.specialise(Pack(stored, width, packed));
    }

    /// Quick only where `self` is a constant.
    #[inline(always)]
    fn pack_rows(self, stored: &[u8], width: usize, packed: &mut [u8]) {
        let (format, chunks) = (self.format(), Self::chunks(width));
        let empty = Piece { codes: [0; CHUNK_COLUMNS], lines: Default::default() };
        let (mut block, mut pieces) = (Block::EMPTY, vec![empty; chunks]);
        packed.fill(0);
        for (row, bytes) in stored.chunks_exact(width / format.values * format.bytes).enumerate() {
            for (index, bytes) in bytes.chunks_exact(format.bytes).enumerate() {
                block.read(format, bytes);
                for first in (0..format.values).step_by(self.group()) {
                    let column = index * format.values + first;
                    let (piece, at) = (&mut pieces[column / CHUNK_COLUMNS], column % CHUNK_COLUMNS);
                    piece.codes[at..][..self.group()]
                        .copy_from_slice(&block.codes[first..][..self.group()]);
                    piece.lines[at / self.group()] = self.line(&block, first / format.group);
                }
            }
            let band = &mut packed[row / BAND_ROWS * chunks * self.chunk_bytes()..];
            for (piece, chunk) in pieces.iter().zip(band.chunks_exact_mut(self.chunk_bytes())) {
                self.put(piece, row % BAND_ROWS, chunk);
            }
        }
    }

    #[inline(always)]
    fn line(self, block: &Block, group: usize) -> [u16; 2] {
        let (format, (scale, offset)) = (self.format(), block.line(self.format(), group));
        let line = [scale, offset + scale * (format.level(0) + self.centre()) as f32];
        match format.codes.bits {
            8 => line.map(|number| f16::from_f32(number).to_bits()),
            _ => line.map(|number| bf16::from_f32(number).to_bits()),
        }
    }

    /// A row's four lanes are neighbours, so it has one run of bytes in each part of a chunk.
    #[inline(always)]
    fn put(self, piece: &Piece, row: usize, chunk: &mut [u8]) {
        let (low_bits, high_bits) = (self.format().codes.bits, self.format().high_bit_count());
        let (low, rest) = chunk.split_at_mut(BAND_ROWS * 16 * low_bits);
        let (high, lines) = rest.split_at_mut(BAND_ROWS * 16 * high_bits);
        put_codes(&piece.codes, 0, low_bits, &mut low[row * 16 * low_bits..]);
        if high_bits > 0 {
            put_codes(&piece.codes, low_bits, high_bits, &mut high[row * 16 * high_bits..]);
        }
        let (groups, size) = (CHUNK_COLUMNS / self.group(), self.line_bytes());
        for (group, line) in piece.lines[..groups].iter().enumerate() {
            // Of groups of sixteen, two lanes have the even ones and two the odd ones.
            let place = if self.group() == 16 { group % 2 * 4 + group / 2 } else { group };
            lines[(row * groups + place) * size..][..size]
                .copy_from_slice(&bytemuck::bytes_of(line)[..size]);
        }
    }
}

/// Writes `bits` of each code, from bit `lowest` on, as the words of four lanes.
#[inline(always)]
fn put_codes(codes: &[u8; CHUNK_COLUMNS], lowest: usize, bits: usize, bytes: &mut [u8]) {
    let mask = ((1 << bits) - 1) * 0x1_0001;
    for lane in 0..4 {
        let mut words = [0u32; 8];
        for pair in 0..16 {
            let at = pair / 4 * 32 + lane * 8 + pair % 4 * 2;
            let both = u32::from(codes[at]) | u32::from(codes[at + 1]) << 16;
            words[pair * bits / 16] |= (both >> lowest & mask) << (pair * bits % 16);
        }
        bytes[4 * bits * lane..][..4 * bits].copy_from_slice(bytemuck::cast_slice(&words[..bits]));
    }
}
