//! The vocabulary that model families, the scheduler and the backends share.

pub mod attention;
pub mod fp8;
pub mod random;

#[cfg(feature = "engine")]
mod counts;
#[cfg(feature = "engine")]
mod element;
#[cfg(feature = "engine")]
mod mask;
#[cfg(feature = "engine")]
mod pick;
#[cfg(feature = "engine")]
mod program;
#[cfg(feature = "engine")]
pub mod quant;
#[cfg(feature = "engine")]
mod readout;
#[cfg(feature = "engine")]
mod step;
#[cfg(feature = "engine")]
mod tensor;

#[cfg(feature = "engine")]
pub use {
    counts::Counts,
    element::Element,
    mask::{Allowed, Ending, Mask},
    pick::{Adjustment, Draw, MAX_TOP_LOGPROBS, Pick, Picked, Sampling, Selection},
    program::{
        Activation, Attend, Buffer, CacheGroup, CacheLayer, Embed, Epilogue, Expert, Experts, Form,
        Head, Keeping, Linear, Lookup, Norm, Normalise, Op, PerHead, Pool, Pooling, Program, Recur,
        Rope, RopeAndStore, Routing, Slice,
    },
    readout::{Readout, sigmoid},
    step::{Entry, Input, Limits, Manner, Move, Outcome, Output, Question, Step},
    tensor::{Packed, Packing, Source, Tensor, paired_place},
};
