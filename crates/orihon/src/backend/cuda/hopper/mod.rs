//! The parts of all kernels that use the instructions which only Hopper has.

pub const TILES: &str = include_str!("tiles.cuh");
pub const WGMMA: &str = include_str!("wgmma.cuh");

/// All that a block may have.
pub const SHARED_BYTES: usize = 227 << 10;
