//! How a GPU backend refuses a program that it cannot run.

use crate::ops::{CacheGroup, Op, Program};
use crate::{Error, ErrorKind, Result};

/// The sizes that a backend's kernels take. A fault is why they cannot take something.
pub trait Support {
    /// As in "on a GPU".
    const PLACE: &str;
    /// Rows and heads are multiples of this.
    const MULTIPLE: usize;

    fn group_fault(group: &CacheGroup) -> Option<String>;

    fn op_fault(op: &Op) -> Option<String>;

    fn check(program: &Program) -> Result<()> {
        let matrices = program.matrices().map(|own| Self::row_fault(own.columns, &own.name));
        let groups = program.groups.iter().map(Self::group_fault);
        let ops = program.ops.iter().map(Self::op_fault);
        let fault = matrices.chain(groups).chain(ops).flatten().next();
        fault.map_or(Ok(()), |fault| Err(refusal(&format!("on {} {fault}", Self::PLACE))))
    }

    fn row_fault(width: usize, owner: &str) -> Option<String> {
        let unit = Self::MULTIPLE;
        (!width.is_multiple_of(unit))
            .then(|| format!("rows are multiples of {unit}, and those of {owner} have {width}"))
    }

    fn size_fault(name: &str, size: usize, most: usize) -> Option<String> {
        let unit = Self::MULTIPLE;
        (!size.is_multiple_of(unit) || size > most)
            .then(|| format!("{name} is a multiple of {unit} up to {most}, not {size}"))
    }
}

pub fn refusal(cause: &str) -> Error {
    Error::invalid(format!("{cause}; use the device `cpu` instead"))
}

/// Adds `advice` if the GPU is too small.
pub fn advise(error: Error, advice: &str) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => Error::out_of_memory(format!("on the GPU, {error}; {advice}")),
        _ => error,
    }
}
