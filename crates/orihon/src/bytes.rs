//! Sizes for people.

use std::fmt;

/// A size, shown in the unit that suits it.
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, shift) = match self.0 {
            ..0x10_0000 => ("KiB", 10),
            0x10_0000..0x4000_0000 => ("MiB", 20),
            _ => ("GiB", 30),
        };
        write!(f, "{:.1} {unit}", self.0 as f64 / f64::from(1 << shift))
    }
}
