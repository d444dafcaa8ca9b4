//! Joining attention over separate sets of keys.

use super::operands::{as_log_sums, expect};
use super::{Context, Tensor, TensorMut, require};
use crate::Result;
use crate::backend::library::MAX_PARTS;
use crate::ops::attention::Part;

impl Context {
    /// Gives the attention over all keys from that over separate sets of them. Each of up to 16
    /// `parts` is an output and its [log-sum-exp](super::Operands::log_sums). Their types may
    /// differ. One whose log-sum-exp is infinite saw no key. Sinks belong in one part only. On
    /// CUDA it neither allocates nor waits.
    ///
    /// ```
    /// use orihon::attention::{Context, Tensor, TensorMut};
    ///
    /// // One query of one head. The second set of keys has three times the weight of the first.
    /// let (outputs, log_sums) = ([[4.0, 0.0], [0.0, 4.0]], [[0.0], [3f32.ln()]]);
    /// let parts = [0, 1].map(|i| (Tensor::new(&outputs[i], &[1, 1, 2]), Tensor::new(&log_sums[i], &[1, 1])));
    /// let mut merged = [0.0; 2];
    /// Context::cpu(Some(1))?.merge(&parts, TensorMut::new(&mut merged, &[1, 1, 2]), None)?;
    /// assert_eq!(merged.map(f32::round), [1.0, 3.0]);
    /// # Ok::<(), orihon::Error>(())
    /// ```
    pub fn merge(
        &self,
        parts: &[(Tensor, Tensor)],
        output: TensorMut,
        log_sums: Option<TensorMut>,
    ) -> Result<()> {
        let (count, place) = (parts.len(), self.library().place());
        require!(
            (1..=MAX_PARTS).contains(&count),
            "a merge has 1 to {MAX_PARTS} parts, not {count}"
        );
        let output = output.rows("output", place)?;
        let log_sums = log_sums
            .map(|tensor| as_log_sums("log_sums", tensor.scattered("log_sums", place)?, &output));
        let mut checked = [Part { output, log_sums: output }; MAX_PARTS];
        for (part, (own, log_sums)) in checked.iter_mut().zip(parts) {
            let names = ["a part's output", "a part's log_sums"];
            part.output = own.rows(names[0], place)?;
            expect(names[0], &part.output, part.output.data_type, output.shape)?;
            part.log_sums = as_log_sums(names[1], log_sums.scattered(names[1], place)?, &output)?;
        }
        let log_sums = log_sums.transpose()?;
        if output.shape.contains(&0) {
            return Ok(());
        }
        // SAFETY: the shapes were checked, and the tensors borrow the memory.
        unsafe { self.library().merge(&checked[..count], &output, log_sums.as_ref()) }
    }
}
