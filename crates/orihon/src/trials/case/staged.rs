//! A case's tensors on a device, and what a run left in them.

use super::Case;
use super::placement::Placement;
use crate::Result;
use crate::attention::{DataType, Operands, Tensor, TensorMut};
use crate::trials::rig::{Buffer, Image, Layout};
use crate::trials::{Rig, ensure};

/// Whatever the library has no need to read is NaN, and so are the outputs.
pub struct Staged {
    case: Case,
    placement: Placement,
    inputs: Inputs,
    output: Buffer,
    log_sums: Option<(Layout, Buffer)>,
}

struct Inputs {
    /// Of queries, keys and values.
    buffers: Vec<Buffer>,
    mask: Option<(Layout, Buffer)>,
    slopes: Option<(Layout, Buffer)>,
    sinks: Option<(Layout, Buffer)>,
    seed: u64,
}

/// The results by sequence and then by token and head.
pub struct Outcome(pub Vec<Vec<Row>>);

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub output: Vec<f32>,
    pub log_sum: Option<f32>,
}

impl Staged {
    pub fn new(case: &Case, rig: &Rig) -> Result<Self> {
        let placement = case.placement();
        let (mut images, output) = (input_images(case, &placement)?, &placement.layouts[3]);
        images.push(case.image(output, output.end())?);
        let buffers = images.into_iter().map(|image| rig.load(image)).collect::<Result<_>>()?;
        Self::around(case, rig, placement, buffers)
    }

    /// Quickly, for timing: queries, keys and values are any normal numbers.
    pub fn with_noise(case: &Case, rig: &Rig) -> Result<Self> {
        let placement = case.placement();
        let noise = |(buffer, layout)| rig.noise(layout, placement.end(buffer), buffer as u64);
        let buffers = placement.layouts.iter().enumerate().map(noise).collect::<Result<_>>()?;
        Self::around(case, rig, placement, buffers)
    }

    /// Adds the small tensors to the `buffers` of queries, keys, values and output.
    fn around(case: &Case, rig: &Rig, placement: Placement, buffers: Vec<Buffer>) -> Result<Self> {
        let (heads, mut inputs) = (case.query_heads, buffers);
        let filled = |layout: Layout, row: &dyn Fn([usize; 3]) -> Vec<f32>| {
            let mut image = Image::new(layout.end())?;
            layout.rows().for_each(|index| image.put(&layout, index, &row(index)));
            rig.load(image).map(|buffer| (layout, buffer))
        };
        let by_head = |rows, number: &dyn Fn(usize, usize) -> f32| {
            let row = |[_, _, row]: [usize; 3]| (0..heads).map(|head| number(row, head)).collect();
            filled(Layout::dense(DataType::F32, [1, 1, rows, heads]), &row)
        };
        let mask = case.mask.map(|mask| {
            let whole = [case.lengths.len(), heads, case.longest().0, case.longest().1];
            let shape = std::array::from_fn(|i| if mask.broadcasts[i] { 1 } else { whole[i] });
            let order = if mask.transposed { [0, 1, 3, 2] } else { [0, 1, 2, 3] };
            let row = |index| case.mask_row(&mask, index, shape[3]);
            filled(Layout::ordered(mask.data_type, shape, order, 0), &row)
        });
        let slopes = || by_head(case.slope_rows(), &|sequence, head| case.slope(sequence, head));
        let output = &placement.layouts[3];
        let log_sums = || filled(case.log_sums_layout(output), &|_| Vec::new());
        Ok(Self {
            case: case.clone(),
            output: inputs.remove(3),
            log_sums: case.log_sums.then(log_sums).transpose()?,
            inputs: Inputs {
                buffers: inputs,
                mask: mask.transpose()?,
                slopes: case.alibi.then(slopes).transpose()?,
                sinks: case.sinks.then(|| by_head(1, &|_, head| case.sink(head))).transpose()?,
                seed: case.seed,
            },
            placement,
        })
    }

    pub fn operands(&mut self) -> Operands<'_> {
        let log_sums = self.log_sums.as_mut().map(|(layout, buffer)| buffer.tensor_mut(layout));
        let output = self.output.tensor_mut(&self.placement.layouts[3]);
        self.inputs.operands(&self.placement, output, log_sums)
    }

    /// The same, for a backward pass.
    pub fn saved(&self) -> Operands<'_, Tensor<'_>> {
        let log_sums = self.log_sums.as_ref().map(|(layout, buffer)| buffer.tensor(layout));
        self.inputs.operands(
            &self.placement,
            self.output.tensor(&self.placement.layouts[3]),
            log_sums,
        )
    }

    /// The output and its log-sum-exp, if the case has that.
    pub fn results(&self) -> Option<(Tensor<'_>, Tensor<'_>)> {
        let (layout, log_sums) = self.log_sums.as_ref()?;
        Some((self.output.tensor(&self.placement.layouts[3]), log_sums.tensor(layout)))
    }

    pub fn results_mut(&mut self) -> (TensorMut<'_>, Option<TensorMut<'_>>) {
        let log_sums = self.log_sums.as_mut().map(|(layout, buffer)| buffer.tensor_mut(layout));
        (self.output.tensor_mut(&self.placement.layouts[3]), log_sums)
    }

    /// Becomes another case with the same tensors, at the same addresses on the GPU.
    #[cfg(feature = "cuda")]
    pub fn refill(&mut self, case: &Case) -> Result<()> {
        assert_eq!(case.placement().layouts, self.placement.layouts);
        for (buffer, image) in self.inputs.buffers.iter().zip(input_images(case, &self.placement)?)
        {
            if let Buffer::Cuda(memory) = buffer {
                memory.write(&image)?;
            }
        }
        self.case = case.clone();
        Ok(())
    }

    /// Fails if anything was written between the rows.
    pub fn outcome(self) -> Result<Outcome> {
        let (case, layout) = (&self.case, &self.placement.layouts[3]);
        let mut output = self.output.into_image()?;
        let log_sums = self.log_sums.map(|(at, buffer)| buffer.into_image().map(|own| (at, own)));
        let (mut log_sums, mut sequences) = (log_sums.transpose()?, Vec::new());
        for (sequence, &(tokens, _)) in case.lengths.iter().enumerate() {
            let mut rows = Vec::new();
            for [a, b] in (0..tokens).map(|token| case.token_place(sequence, token)) {
                let sums = log_sums.as_mut().map(|(layout, image)| image.take(layout, [0, a, b]));
                rows.extend((0..case.query_heads).map(|head| Row {
                    output: output.take(layout, [a, b, head]),
                    log_sum: sums.as_ref().map(|sums| sums[head]),
                }));
            }
            sequences.push(rows);
        }
        let stray = output.first_written().or(log_sums.and_then(|(_, own)| own.first_written()));
        ensure!(stray.is_none(), "byte {stray:?} of an output was written, and is in no row");
        Ok(Outcome(sequences))
    }
}

impl Inputs {
    fn operands<T>(
        &self,
        placement: &Placement,
        output: T,
        log_sums: Option<T>,
    ) -> Operands<'_, T> {
        let Placement { layouts, buffers } = placement;
        let [queries, keys, values] =
            [0, 1, 2].map(|input| self.buffers[buffers[input]].tensor(&layouts[input]));
        let mut all = Operands::new(queries, keys, values, output).seed(self.seed);
        let [mask, slopes, sinks] = [&self.mask, &self.slopes, &self.sinks]
            .map(|own| own.as_ref().map(|(layout, buffer)| buffer.tensor(layout)));
        all = log_sums.into_iter().fold(all, Operands::log_sums);
        all = mask.into_iter().fold(all, Operands::mask);
        all = slopes.into_iter().fold(all, Operands::slopes);
        sinks.into_iter().fold(all, Operands::sinks)
    }
}

fn input_images(case: &Case, placement: &Placement) -> Result<Vec<Image>> {
    let Placement { layouts, buffers } = placement;
    let image = |buffer: usize| case.image(&layouts[buffer], placement.end(buffer));
    let (mut images, tables) = ((0..3).map(image).collect::<Result<Vec<_>>>()?, case.tables());
    let mut put = |input: usize, [a, b]: [usize; 2], head, row: &[f32]| {
        images[buffers[input]].put(&layouts[input], [a, b, head], row);
    };
    for (sequence, &(tokens, _)) in case.lengths.iter().enumerate().filter(|(_, own)| own.0 > 0) {
        for token in 0..tokens {
            for head in 0..case.query_heads {
                put(0, case.token_place(sequence, token), head, &case.query(sequence, token, head));
            }
        }
        for key in case.reach(sequence, 0).start..case.reach(sequence, tokens - 1).end {
            for head in 0..case.kv_heads {
                for (side, row) in case.cached(sequence, key, head).iter().enumerate() {
                    put(1 + side, case.key_place(&tables, sequence, key), head, row);
                }
            }
        }
    }
    Ok(images)
}
