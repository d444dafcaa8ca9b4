//! Burn's CUDA backend. It lends its pointers but not its stream, so the kernels run on a stream of
//! ours, which the card itself orders against all else in the context.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};

use burn_cubecl::cubecl::cuda::CudaRuntime;
use burn_cubecl::tensor::CubeTensor;
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};
use orihon::attention::{Context, Tensor, TensorMut};
use orihon::internal::Plans;

use super::cube::failure;
use super::{Work, all, lock};
use crate::Result;
use crate::problem::data_type;

/// The release that brought events of whole contexts.
const CUDA_12_5: i32 = 12_050;

static CARDS: Mutex<BTreeMap<usize, Card>> = Mutex::new(BTreeMap::new());

type OfContext = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

struct Card {
    /// Dropped before the stream that they use.
    plans: Plans,
    stream: Arc<CudaStream>,
    event: CudaEvent,
    /// Record an event for the whole context, and make that wait for one. An older driver has neither,
    /// and the host waits instead.
    ordering: Option<(OfContext, OfContext)>,
}

pub fn run<const N: usize>(
    number: usize,
    inputs: &[CubeTensor],
    outputs: &[CubeTensor; N],
    work: impl Work<N>,
) -> Result<()> {
    // Each call returns after Burn has launched all that came before it, and pins the buffer.
    let pin = |tensor: &CubeTensor| {
        let handle = tensor.handle.clone();
        tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(handle).map_err(failure)
    };
    let pinned = inputs.iter().chain(outputs).map(pin).collect::<Result<Vec<_>>>()?;
    let place =
        |index: usize| (pinned[index].resource().ptr, pinned[index].resource().size as usize);
    let views = inputs.iter().enumerate().map(|(index, CubeTensor { meta, dtype, .. })| {
        let (data_type, (address, bytes)) = (data_type("an input", *dtype)?, place(index));
        // SAFETY: Burn uses the primary context too, and all its later work waits for ours.
        Ok(unsafe { Tensor::on_cuda(data_type, address, bytes, meta.shape()) }
            .strides(meta.strides()))
    });
    let views = views.collect::<Result<Vec<_>>>()?;
    let written = all(std::array::from_fn(|index| {
        let (output, (address, bytes)) = (&outputs[index], place(inputs.len() + index));
        let data_type = data_type("an output", output.dtype)?;
        // SAFETY: as above, and nothing else knows the outputs yet.
        Ok(unsafe { TensorMut::on_cuda(data_type, address, bytes, output.meta.shape()) })
    }))?;

    let mut cards = lock(&CARDS);
    let card = match cards.entry(number) {
        Entry::Occupied(card) => card.into_mut(),
        Entry::Vacant(place) => place.insert(Card::open(number)?),
    };
    card.follow_burn().map_err(failure)?;
    let outcome = work(&mut card.plans, &views, written);
    card.precede_burn().map_err(failure)?;
    Ok(outcome?)
}

impl Card {
    fn open(number: usize) -> Result<Self> {
        let context = CudaContext::new(number).map_err(failure)?;
        let (stream, event) =
            (context.new_stream().map_err(failure)?, context.new_event(None).map_err(failure)?);
        // SAFETY: the card keeps the stream, and so its context, for as long as the plans.
        let kernels = unsafe { Context::cuda(context.cu_ctx().cast(), stream.cu_stream().cast()) }?;
        let ordering = driver_function(c"cuCtxRecordEvent").zip(driver_function(c"cuCtxWaitEvent"));
        Ok(Self { plans: Plans::new(kernels), stream, event, ordering })
    }

    fn follow_burn(&self) -> Result<(), DriverError> {
        let context = self.stream.context();
        let Some((record, _)) = self.ordering else { return context.synchronize() };
        context.bind_to_thread()?;
        // SAFETY: the event is of this context.
        unsafe { record(context.cu_ctx(), self.event.cu_event()) }.result()?;
        self.stream.wait(&self.event)
    }

    fn precede_burn(&self) -> Result<(), DriverError> {
        let Some((_, wait)) = self.ordering else { return self.stream.synchronize() };
        self.event.record(&self.stream)?;
        // SAFETY: as above.
        unsafe { wait(self.stream.context().cu_ctx(), self.event.cu_event()) }.result()
    }
}

/// Asked for at run time, since the bindings follow the toolkit and not the driver.
fn driver_function(name: &CStr) -> Option<OfContext> {
    let mut address: *mut c_void = std::ptr::null_mut();
    // SAFETY: the call writes one pointer, which is null or a function of this signature.
    unsafe {
        sys::cuGetProcAddress_v2(name.as_ptr(), &mut address, CUDA_12_5, 0, std::ptr::null_mut())
            .result()
            .ok()?;
        std::mem::transmute::<*mut c_void, Option<OfContext>>(address)
    }
}
