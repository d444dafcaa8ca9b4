//! The description of a block format: where its numbers lie, and what they mean.
//!
//! A block has a `scale` and perhaps an `offset`. Each of its groups has a whole number that
//! multiplies either. A value is `scale * scales[group] * level(code) + offset * offsets[group]`.

#[derive(Debug, Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    /// Its number in a GGUF file, if it has one.
    pub id: Option<u32>,
    /// In one block.
    pub values: usize,
    pub bytes: usize,
    /// Values in one group: 16 or 32.
    pub group: usize,
    pub codes: Field,
    /// More bits of each code, above those of `codes`.
    pub high_bits: Option<Field>,
    pub levels: Levels,
    pub scale: Scale,
    /// The byte at which an f16 lies, and the sign that it gets.
    pub offset: Option<(usize, f32)>,
    pub groups: Option<Groups>,
}

/// Numbers of `bits` bits from byte `offset` on. The first `run` of them are the lowest bits of
/// `run` bytes, the next `run` are the bits above those, and so on until these bytes are full.
#[derive(Debug, Clone, Copy)]
pub struct Field {
    pub offset: usize,
    pub bits: usize,
    pub run: usize,
}

/// The whole number that each code stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Levels {
    /// Consecutive, starting with this one.
    From(i8),
    /// Stored in two's complement. Once read, these are like `From(-128)`.
    Signed,
    Table([i8; 16]),
}

#[derive(Debug, Clone, Copy)]
pub enum Scale {
    /// An f16 at this byte.
    Half(usize),
    /// Two to the power of this byte less 128.
    Exponent(usize),
}

/// How the groups' whole numbers are stored.
#[derive(Debug, Clone, Copy)]
pub enum Groups {
    /// A signed byte for each scale.
    Bytes(usize),
    /// A byte for each group: the scale in its low half, the offset in its high half.
    Nibbles(usize),
    /// The low and the high bits of each scale plus 32.
    Centred(Field, Field),
    /// Eight scales and eight offsets of six bits, in twelve bytes.
    SixBit(usize),
}

impl Format {
    /// One group of 32, with an f16 scale at the start.
    pub const fn new(name: &'static str, id: u32, values: usize, bytes: usize) -> Self {
        Self { id: Some(id), ..Self::own(name, values, bytes) }
    }

    /// The same, for a format that GGUF lacks.
    pub const fn own(name: &'static str, values: usize, bytes: usize) -> Self {
        Self {
            name,
            id: None,
            values,
            bytes,
            group: 32,
            codes: Field { offset: 0, bits: 8, run: 32 },
            high_bits: None,
            levels: Levels::Signed,
            scale: Scale::Half(0),
            offset: None,
            groups: None,
        }
    }

    pub const fn codes(self, codes: Field, levels: Levels) -> Self {
        Self { codes, levels, ..self }
    }

    pub const fn high_bits(self, field: Field) -> Self {
        Self { high_bits: Some(field), ..self }
    }

    pub const fn scale(self, scale: Scale) -> Self {
        Self { scale, ..self }
    }

    pub const fn offset(self, byte: usize, sign: f32) -> Self {
        Self { offset: Some((byte, sign)), ..self }
    }

    pub const fn groups(self, group: usize, groups: Groups) -> Self {
        Self { group, groups: Some(groups), ..self }
    }

    pub const fn high_bit_count(&self) -> usize {
        if let Some(field) = self.high_bits { field.bits } else { 0 }
    }

    pub const fn code_bits(&self) -> usize {
        self.codes.bits + self.high_bit_count()
    }

    #[inline(always)]
    pub const fn level(&self, code: u8) -> i32 {
        match self.levels {
            Levels::From(first) => first as i32 + code as i32,
            Levels::Signed => code as i32 - 128,
            Levels::Table(table) => table[code as usize % 16] as i32,
        }
    }

    /// The lowest level and the highest.
    pub const fn level_range(&self) -> (i32, i32) {
        let (mut lowest, mut highest, mut code) = (i32::MAX, i32::MIN, 0);
        while code < 1 << self.code_bits() {
            let level = self.level(code as u8);
            lowest = if level < lowest { level } else { lowest };
            highest = if level > highest { level } else { highest };
            code += 1;
        }
        (lowest, highest)
    }
}

impl Field {
    /// Puts each of the field's numbers into `numbers`, above the `shift` bits that they have.
    #[inline(always)]
    pub fn read(self, block: &[u8], shift: usize, numbers: &mut [u8]) {
        for (index, numbers) in numbers.chunks_exact_mut(self.run).enumerate() {
            let (start, from) = self.place(index);
            for (number, byte) in numbers.iter_mut().zip(&block[start..][..self.run]) {
                let below = if shift == 0 { 0 } else { *number };
                *number = below | (byte >> from & self.mask()) << shift;
            }
        }
    }

    /// The reverse of `read`, into a field of zeros.
    #[inline(always)]
    pub fn write(self, numbers: &[u8], shift: usize, block: &mut [u8]) {
        for (index, numbers) in numbers.chunks_exact(self.run).enumerate() {
            let (start, to) = self.place(index);
            for (byte, number) in block[start..][..self.run].iter_mut().zip(numbers) {
                *byte |= (number >> shift & self.mask()) << to;
            }
        }
    }

    /// The first byte and the lowest bit of a run.
    #[inline(always)]
    pub fn place(self, run: usize) -> (usize, usize) {
        let per_byte = 8 / self.bits;
        (self.offset + run / per_byte * self.run, run % per_byte * self.bits)
    }

    #[inline(always)]
    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }
}
