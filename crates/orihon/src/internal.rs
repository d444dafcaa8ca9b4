//! What only the `orihon` binary and the adapters need. It is outside the crate's promise of stability.

pub use crate::attention::plans::Plans;
pub use crate::bytes::Bytes;
#[cfg(feature = "swarm")]
pub use crate::engine::fail_next_step;
pub use crate::error::overflow;
pub use crate::memory::timing::{median, time_pages};
pub use crate::ops::attention::Dropout;
pub use crate::trials::{
    Arrangement, Call, Case, Form, Mask, Measurement, Rig, Sample, Workload, attention_samples,
    attention_workloads, check_attention, prepare_workloads,
};
#[cfg(feature = "engine")]
pub use crate::{
    backend::conformance::{Check, check_device},
    backend::survey::{Finding, survey},
    checkpoint::{LocalModel, local_models},
    device::host::bound_spare_heap,
    engine::inspect::{Description, describe, pull},
    engine::{
        Activity, MAX_TEXT_BYTES, activity, asleep, context_ceiling, default_temperature,
        simulate_fault, wake_if_room,
    },
};
