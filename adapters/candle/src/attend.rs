//! Dense and ragged attention, with gradients.

use candle_core::{D, DType, Result, Tensor};
use orihon::attention::{Attention, Batch, Gradients, Operands};

use crate::device::with_plans;
use crate::options::Extras;
use crate::views::{Output, check, read, readable};
use crate::{Options, graph, require};

/// Attention over tensors of `[batch, length, heads, head size]`, as in `candle-flash-attn`.
///
/// Keys and values may have fewer heads than the queries, and values another head size. The types
/// are f32, f16 and bf16. A query that sees no key gives zeros.
pub fn attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    options: &Options,
) -> Result<Tensor> {
    let described = describe([queries, keys, values], 4)?;
    check_mask(options, [queries.dim(1)?, keys.dim(1)?])?;
    let batch = Batch::dense(queries.dim(0)?, queries.dim(1)?, keys.dim(1)?);
    attend([queries, keys, values], described, batch, options)
}

/// The same over sequences that follow each other in tensors of `[length, heads, head size]`.
/// `lengths` has the number of queries and of keys for each.
pub fn ragged_attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    lengths: &[(usize, usize)],
    options: &Options,
) -> Result<Tensor> {
    let described = describe([queries, keys, values], 3)?;
    let add = |all: (usize, usize), own: &(usize, usize)| {
        (all.0.saturating_add(own.0), all.1.saturating_add(own.1))
    };
    let (given, wanted) = (lengths.iter().fold((0, 0), add), (queries.dim(0)?, keys.dim(0)?));
    require!(
        given == wanted,
        "lengths: they add up to {given:?} queries and keys, and the tensors have {wanted:?}"
    );
    check_mask(
        options,
        lengths.iter().fold([0; 2], |most, own| [most[0].max(own.0), most[1].max(own.1)]),
    )?;
    attend([queries, keys, values], described, Batch::ragged(lengths.iter().copied()), options)
}

/// The library would read the first rows of a larger one, which for a causal mask are the wrong ones.
fn check_mask(options: &Options, longest: [usize; 2]) -> Result<()> {
    let Some(&[_, _, queries, keys]) = options.mask.as_ref().map(Tensor::dims) else {
        return Ok(());
    };
    let fits = [queries, keys].into_iter().zip(longest).all(|(own, most)| own == most || own == 1);
    require!(fits, "mask: expected {longest:?} queries and keys, not {:?}", [queries, keys]);
    Ok(())
}

fn describe([queries, keys, values]: [&Tensor; 3], rank: usize) -> Result<Attention> {
    let data_type = check("queries", queries, rank, queries.device())?;
    for (name, tensor) in [("keys", keys), ("values", values)] {
        let own = check(name, tensor, rank, queries.device())?;
        require!(own == data_type, "{name}: expected the queries' type {data_type}, not {own}");
    }
    let (heads, kv_heads) = (queries.dim(D::Minus2)?, keys.dim(D::Minus2)?);
    let attention = Attention::new(data_type, heads, kv_heads, queries.dim(D::Minus1)?);
    Ok(attention.value_size(values.dim(D::Minus1)?))
}

/// What the backward pass needs, beside the tensors that Candle keeps.
struct Saved {
    attention: Attention,
    batch: Batch,
    extras: Extras,
    log_sums: Tensor,
}

fn attend(
    inputs @ [queries, keys, values]: [&Tensor; 3],
    attention: Attention,
    batch: Batch,
    options: &Options,
) -> Result<Tensor> {
    let (device, rows) = (queries.device(), &queries.dims()[..queries.rank() - 1]);
    let (attention, extras) = options.prepare(attention, device)?;
    let mut output =
        Output::new(&[rows, &[values.dim(D::Minus1)?]].concat(), queries.dtype(), device)?;
    let mut log_sums = Output::new(rows, DType::F32, device)?;
    read(&extras.after(&[readable(queries)?, readable(keys)?, readable(values)?]), |views| {
        let operands =
            Operands::new(views[0], views[1], views[2], output.view()?).log_sums(log_sums.view()?);
        with_plans(device, |plans| {
            plans.forward(&attention, &batch)?.run(extras.add(operands, &views[3..]))
        })
    })?;
    let log_sums = log_sums.into_tensor();
    let saved = Saved { attention, batch, extras, log_sums: log_sums.clone() };
    let output = graph::attach(output, inputs, Box::new(move |tensors| saved.derive(tensors)))?;
    match options.sinks.as_ref().filter(|sinks| sinks.track_op()) {
        Some(sinks) => tie_to_sinks(&output, &sinks.to_dtype(DType::F32)?, &log_sums),
        None => Ok(output),
    }
}

/// An op of Candle's has at most three inputs. So the output is multiplied by a one that has the
/// sinks' slope: raising a sink takes its weight's share from the output.
fn tie_to_sinks(output: &Tensor, sinks: &Tensor, log_sums: &Tensor) -> Result<Tensor> {
    // Infinities would have no difference.
    let (sinks, log_sums) = (&sinks.maximum(-1e30)?, &log_sums.maximum(-1e30)?);
    let weights = sinks.detach().broadcast_sub(log_sums)?.exp()?;
    let one = (weights.broadcast_mul(&(sinks.detach() - sinks)?)? + 1.0)?;
    output.to_dtype(DType::F32)?.broadcast_mul(&one.unsqueeze(D::Minus1)?)?.to_dtype(output.dtype())
}

impl Saved {
    fn derive(&self, tensors: [&Tensor; 5]) -> Result<[Tensor; 3]> {
        let tensors = tensors.into_iter().map(readable).collect::<Result<Vec<_>>>()?;
        let like = |input: &Tensor| Output::new(input.dims(), input.dtype(), input.device());
        let mut gradients = [like(&tensors[0])?, like(&tensors[1])?, like(&tensors[2])?];
        read(&self.extras.after(tensors.iter().chain([&self.log_sums])), |views| {
            let operands = Operands::new(views[0], views[1], views[2], views[3]).log_sums(views[5]);
            let [queries, keys, values] = gradients.each_mut().map(Output::view);
            let gradients = Gradients::new(queries?, keys?, values?, views[4]);
            with_plans(self.log_sums.device(), |plans| {
                plans
                    .backward(&self.attention, &self.batch)?
                    .run(self.extras.add(operands, &views[6..]), gradients)
            })
        })?;
        Ok(gradients.map(Output::into_tensor))
    }
}
