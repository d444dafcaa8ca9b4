//! A case's backward pass: its gradients on a device, and their trial.

use super::derivatives::Derivatives;
use super::{Arrangement, Case, Staged};
use crate::Result;
use crate::attention::{Backward, DataType, Gradients};
use crate::trials::rig::{Buffer, Image, Layout};
use crate::trials::{Rig, ensure};

const NAMES: [&str; 4] = ["queries", "keys", "values", "sinks"];

/// The gradients that are to be written start as NaN.
pub struct Training {
    case: Case,
    /// Those of queries, keys, values and sinks.
    written: [(Layout, Buffer); 4],
    of_output: (Layout, Buffer),
}

impl Training {
    /// With `noise`, the output's gradient is any normal numbers, which is quick.
    pub fn new(case: &Case, rig: &Rig, noise: bool) -> Result<Self> {
        let is_shared = case.arrangement == Arrangement::Broadcast;
        let arrangement = if is_shared { Arrangement::Plain } else { case.arrangement };
        let [queries, keys, values, output] =
            Case { arrangement, ..case.clone() }.placement().layouts;
        let sinks = Layout::ordered(DataType::F32, [1, 1, 1, case.query_heads], [0, 1, 3, 2], 1);
        let of_noise = |layout: &Layout| rig.noise(layout, layout.end(), 9);
        let [queries, keys, values, sinks] = [queries, keys, values, sinks].map(|layout| {
            let buffer = if noise {
                of_noise(&layout)
            } else {
                rig.load(case.image(&layout, layout.end())?)
            };
            buffer.map(|buffer| (layout, buffer))
        });
        let of_output =
            if noise { of_noise(&output)? } else { rig.load(case.output_gradients(&output)?)? };
        Ok(Self {
            case: case.clone(),
            written: [queries?, keys?, values?, sinks?],
            of_output: (output, of_output),
        })
    }

    pub fn gradients(&mut self) -> Gradients<'_> {
        let [queries, keys, values, sinks] =
            self.written.each_mut().map(|(layout, buffer)| buffer.tensor_mut(layout));
        let all = Gradients::new(queries, keys, values, self.of_output.1.tensor(&self.of_output.0));
        if self.case.sinks { all.sinks(sinks) } else { all }
    }

    /// Fails if anything was written between the rows.
    fn outcome(self) -> Result<Derivatives<f32>> {
        let (case, mut outcome) = (&self.case, Derivatives::default());
        for (kind, (layout, buffer)) in self.written.into_iter().enumerate() {
            let (mut image, mut places) = (buffer.into_image()?, Vec::new());
            for (sequence, &(tokens, keys)) in case.lengths.iter().enumerate() {
                match kind {
                    0 => places.extend((0..tokens).map(|token| case.token_place(sequence, token))),
                    1 | 2 => places.extend((0..keys).map(|key| case.key_place(&[], sequence, key))),
                    _ => {}
                }
            }
            places.extend((kind == 3 && case.sinks).then_some([0, 0]));
            for [a, b] in places {
                outcome[kind]
                    .extend((0..layout.shape[2]).map(|head| image.take(&layout, [a, b, head])));
            }
            let stray = image.first_written();
            ensure!(
                stray.is_none(),
                "byte {stray:?} of the {}' gradient is in no row",
                NAMES[kind]
            );
        }
        Ok(outcome)
    }
}

impl Case {
    /// Like [`check`](Self::check), for the forward pass and then the backward one.
    pub fn check_gradients(&self, rig: &Rig) -> Result<String> {
        let mut backward = self.backward(rig)?;
        let derivatives = self.differentiate(rig, &mut backward)?;
        self.judge_gradients(&derivatives, &backward.kernels())
    }

    pub(in crate::trials) fn backward(&self, rig: &Rig) -> Result<Backward> {
        Backward::new(&rig.context, &self.attention(), &self.batch())
    }

    /// It also judges the forward pass.
    pub(in crate::trials) fn differentiate(
        &self,
        rig: &Rig,
        backward: &mut Backward,
    ) -> Result<Derivatives<f32>> {
        let (mut plan, mut staged) = (self.plan(rig)?, Staged::new(self, rig)?);
        let mut training = Training::new(self, rig, false)?;
        plan.run(staged.operands())?;
        backward.run(staged.saved(), training.gradients())?;
        self.judge(&staged.outcome()?, &plan.kernels())?;
        training.outcome()
    }

    pub(in crate::trials) fn judge_gradients(
        &self,
        outcome: &Derivatives<f32>,
        kernels: &str,
    ) -> Result<String> {
        let (mut worst, mut errors, mut answers) = (0.0f64, 0.0, f64::MIN_POSITIVE);
        for ((name, expected), results) in NAMES.iter().zip(self.derivatives()).zip(outcome) {
            ensure!(expected.len() == results.len(), "the {name}' gradient lacks rows");
            for (row, (expected, results)) in expected.iter().zip(results).enumerate() {
                for (column, (right, &result)) in expected.iter().zip(results).enumerate() {
                    let share = right.share(result);
                    ensure!(
                        share <= 1.0,
                        "{kernels}: the {name}' gradient, row {row}, column {column}: {result}, {right:?}"
                    );
                    worst = worst.max(share);
                    errors += (f64::from(result) - right.value).powi(2);
                    answers += right.value.powi(2);
                }
            }
        }
        let error = (errors / answers).sqrt();
        Ok(format!("error {error:.1e}, at most {worst:.2} of the tolerance, {kernels}"))
    }

    fn output_gradients(&self, layout: &Layout) -> Result<Image> {
        let mut image = self.image(layout, layout.end())?;
        for (sequence, &(tokens, _)) in self.lengths.iter().enumerate() {
            for (token, head) in
                (0..tokens).flat_map(|token| (0..self.query_heads).map(move |head| (token, head)))
            {
                let [a, b] = self.token_place(sequence, token);
                image.put(layout, [a, b, head], &self.output_gradient(sequence, token, head));
            }
        }
        Ok(image)
    }
}
