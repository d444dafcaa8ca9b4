//! The block formats of GGUF, and two for GPTQ and AWQ. Each is one entry of the table below, from
//! which its decoder, its packed layout and its kernels all follow.

mod block;
mod fit;
mod format;
mod noise;
#[cfg(test)]
mod tests;

pub use block::Block;
pub use format::{Field, Format, Levels};
use format::{Groups, Scale};

/// Code that is compiled once for each format. `Q` is its index in [`Quant::ALL`].
pub trait Specialise {
    type Output;
    fn run<const Q: usize>(self) -> Self::Output;
}

macro_rules! quants {
    ($($variant:ident = $format:expr;)*) => {
        /// A format in which runs of values share their scales.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Quant {
            $($variant),*
        }

        impl Quant {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn format(self) -> &'static Format {
                match self {
                    $(Self::$variant => &const { $format }),*
                }
            }

            pub fn specialise<S: Specialise>(self, code: S) -> S::Output {
                match self {
                    $(Self::$variant => code.run::<{ Self::$variant as usize }>()),*
                }
            }
        }
    };
}

const fn field(offset: usize, bits: usize, run: usize) -> Field {
    Field { offset, bits, run }
}

const NON_LINEAR: Levels =
    Levels::Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of E2M1, which makes them whole.
const FP4: Levels = Levels::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

quants! {
    Q8_0 = Format::new("q8_0", 8, 32, 34).codes(field(2, 8, 32), Levels::Signed);
    Q4_0 = Format::new("q4_0", 2, 32, 18).codes(field(2, 4, 16), Levels::From(-8));
    Q4_1 = Format::new("q4_1", 3, 32, 20).codes(field(4, 4, 16), Levels::From(0)).offset(2, 1.0);
    Q5_0 = Format::new("q5_0", 6, 32, 22)
        .codes(field(6, 4, 16), Levels::From(-16))
        .high_bits(field(2, 1, 1));
    Q5_1 = Format::new("q5_1", 7, 32, 24)
        .codes(field(8, 4, 16), Levels::From(0))
        .high_bits(field(4, 1, 1))
        .offset(2, 1.0);
    Q2K = Format::new("q2_k", 10, 256, 84)
        .codes(field(16, 2, 32), Levels::From(0))
        .scale(Scale::Half(80))
        .offset(82, -1.0)
        .groups(16, Groups::Nibbles(0));
    Q3K = Format::new("q3_k", 11, 256, 110)
        .codes(field(32, 2, 32), Levels::From(-4))
        .high_bits(field(0, 1, 32))
        .scale(Scale::Half(108))
        .groups(16, Groups::Centred(field(96, 4, 8), field(104, 2, 4)));
    Q4K = Format::new("q4_k", 12, 256, 144)
        .codes(field(16, 4, 32), Levels::From(0))
        .offset(2, -1.0)
        .groups(32, Groups::SixBit(4));
    Q5K = Format::new("q5_k", 13, 256, 176)
        .codes(field(48, 4, 32), Levels::From(0))
        .high_bits(field(16, 1, 32))
        .offset(2, -1.0)
        .groups(32, Groups::SixBit(4));
    Q6K = Format::new("q6_k", 14, 256, 210)
        .codes(field(0, 4, 64), Levels::From(-32))
        .high_bits(field(128, 2, 32))
        .scale(Scale::Half(208))
        .groups(16, Groups::Bytes(192));
    Iq4Nl = Format::new("iq4_nl", 20, 32, 18).codes(field(2, 4, 16), NON_LINEAR);
    Iq4Xs = Format::new("iq4_xs", 23, 256, 136)
        .codes(field(8, 4, 16), NON_LINEAR)
        .groups(32, Groups::Centred(field(4, 4, 1), field(2, 2, 1)));
    Mxfp4 = Format::new("mxfp4", 39, 32, 17).codes(field(1, 4, 16), FP4).scale(Scale::Exponent(0));
    U4 = Format::own("u4", 128, 72)
        .codes(field(8, 4, 32), Levels::From(0))
        .offset(2, -1.0)
        .groups(32, Groups::Nibbles(4));
    U8 = Format::own("u8", 32, 36).codes(field(4, 8, 32), Levels::From(0)).offset(2, 1.0);
}

impl Quant {
    /// Widens whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        struct Decode<'a>(&'a [u8], &'a mut [f32]);
        impl Specialise for Decode<'_> {
            type Output = ();
            fn run<const Q: usize>(self) {
                let (format, mut block) = (const { Quant::ALL[Q].format() }, Block::EMPTY);
                for (bytes, values) in
                    self.0.chunks(format.bytes).zip(self.1.chunks_mut(format.values))
                {
                    block.read(format, bytes);
                    block.widen(format, values);
                }
            }
        }
        self.specialise(Decode(bytes, values));
    }

    /// Fits whole blocks to `values`.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        struct Encode<'a>(&'a [f32], &'a mut [u8]);
        impl Specialise for Encode<'_> {
            type Output = ();
            fn run<const Q: usize>(self) {
                let format = const { Quant::ALL[Q].format() };
                for (values, bytes) in
                    self.0.chunks(format.values).zip(self.1.chunks_mut(format.bytes))
                {
                    fit::block(format, values).write(format, bytes);
                }
            }
        }
        self.specialise(Encode(values, bytes));
    }
}
