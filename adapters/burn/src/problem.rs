//! A call's arguments, checked.

use burn::Tensor;
use burn::tensor::{DType, Device};
use orihon::attention::DataType;

use crate::error::require;
use crate::{Error, Options, Result};

/// The lowest f16, which hides a key in every type.
const HIDDEN: f32 = -65_504.0;

pub struct Problem {
    /// Queries, keys and values. Either all have autodiff, or none.
    pub inputs: [Tensor<4>; 3],
    /// The mask and the bias in one, without autodiff.
    pub addends: Option<Tensor<4>>,
    /// Its masks are gone, and so is its dropout outside training.
    pub options: Options,
}

pub fn data_type(name: &str, dtype: DType) -> Result<DataType> {
    match dtype {
        DType::F32 | DType::Flex32 => Ok(DataType::F32),
        DType::F16 => Ok(DataType::F16),
        DType::BF16 => Ok(DataType::Bf16),
        other => Err(Error(format!("{name}: expected f32, f16 or bf16, not {}", other.name()))),
    }
}

impl Problem {
    pub fn new(mut inputs: [Tensor<4>; 3], mut options: Options) -> Result<Self> {
        options.check()?;
        check_inputs(&inputs)?;
        let addends = take_addends(&mut options, &inputs)?;
        match inputs.iter().find_map(Tensor::gradient_checkpointing_strategy) {
            Some(strategy) => {
                inputs =
                    inputs.map(|own| own.autodiff().with_gradient_checkpointing_strategy(strategy));
            }
            None => options.dropout = 0.0,
        }
        Ok(Self { inputs, addends, options })
    }

    pub fn device(&self) -> Device {
        self.inputs[0].device()
    }

    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or((self.inputs[0].dims()[3] as f64).sqrt().recip())
    }
}

fn check_device(name: &str, device: Device, queries: &Tensor<4>) -> Result<()> {
    let [own, wanted] = [device, queries.device()].map(Device::without_autodiff);
    require!(own == wanted, "{name}: expected the queries' device {wanted:?}, not {own:?}");
    Ok(())
}

fn check_inputs(inputs @ [queries, keys, values]: &[Tensor<4>; 3]) -> Result<()> {
    let ([batch, heads, _, size], [_, kv_heads, length, _]) = (queries.dims(), keys.dims());
    data_type("queries", queries.dtype())?;
    let strategy = inputs.iter().find_map(Tensor::gradient_checkpointing_strategy);
    for (name, tensor, columns) in [("keys", keys, size), ("values", values, values.dims()[3])] {
        let (shape, wanted) = (tensor.dims(), [batch, kv_heads, length, columns]);
        require!(shape == wanted, "{name}: expected the shape {wanted:?}, not {shape:?}");
        let [own, wanted] = [tensor, queries].map(|own| own.dtype().name());
        require!(own == wanted, "{name}: expected the queries' type {wanted}, not {own}");
        check_device(name, tensor.device(), queries)?;
        let agrees =
            tensor.gradient_checkpointing_strategy().is_none_or(|own| Some(own) == strategy);
        require!(
            agrees,
            "{name}: its gradient checkpointing differs from that of the other inputs"
        );
    }
    require!(
        heads > 0 && heads.is_multiple_of(kv_heads),
        "keys: {heads} query heads cannot share {kv_heads} key heads evenly"
    );
    Ok(())
}

fn take_addends(
    options: &mut Options,
    [queries, keys, _]: &[Tensor<4>; 3],
) -> Result<Option<Tensor<4>>> {
    let ([batch, heads, tokens, _], length) = (queries.dims(), keys.dims()[2]);
    let check = |name, shape: [usize; 4], device| {
        let whole = [batch, heads, tokens, length];
        let fits = shape.iter().zip(whole).all(|(&own, whole)| own == whole || own == 1);
        require!(fits, "{name}: the shape {shape:?} does not broadcast to {whole:?}");
        check_device(name, device, queries)
    };
    if let Some(bias) = &options.bias {
        require!(!bias.is_tracked(), "bias: it wants a gradient, and masks get none; `detach` it");
        data_type("bias", bias.dtype())?;
        check("bias", bias.dims(), bias.device())?;
    }
    let bias = options.bias.take().map(Tensor::without_autodiff);
    let Some(mask) = options.mask.take().map(Tensor::without_autodiff) else { return Ok(bias) };
    check("mask", mask.dims(), mask.device())?;
    // Burn cannot expand an empty axis, and there is no score to hide.
    if batch * tokens * length == 0 {
        return Ok(None);
    }
    let bias =
        bias.unwrap_or_else(|| Tensor::zeros(mask.dims(), (&mask.device(), queries.dtype())));
    let shape: [usize; 4] = std::array::from_fn(|axis| match mask.dims()[axis] {
        1 => bias.dims()[axis],
        own => own,
    });
    Ok(Some(bias.expand(shape).mask_fill(mask.expand(shape), HIDDEN)))
}
