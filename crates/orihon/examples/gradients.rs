//! A training step's attention: forward with dropout, and then the gradients.

use orihon::attention::{
    Attention, Backward, Batch, Context, DataType, Gradients, Operands, Plan, Tensor, TensorMut,
};

fn main() -> orihon::Result<()> {
    let (context, batch) = (Context::cpu(None)?, Batch::dense(2, 100, 100));
    let attention = Attention::new(DataType::F32, 4, 4, 64).causal().dropout(0.1);
    let (shape, count, seed) = (&[2, 100, 4, 64], 2 * 100 * 4 * 64, 7);
    let numbers = |step: f32| Vec::from_iter((0..count).map(|index| (index as f32 * step).sin()));
    let inputs = [0.1, 0.2, 0.3, 0.4].map(numbers);
    let [queries, keys, values, output_gradient] = inputs.each_ref().map(|x| Tensor::new(x, shape));

    let (mut output, mut log_sums) = (vec![0.0; count], vec![0.0; count / 64]);
    Plan::new(&context, &attention, &batch)?.run(
        Operands::new(queries, keys, values, TensorMut::new(&mut output, shape))
            .log_sums(TensorMut::new(&mut log_sums, &shape[..3]))
            .seed(seed),
    )?;

    let mut gradients = [(); 3].map(|()| vec![0.0; count]);
    let [of_queries, of_keys, of_values] = gradients.each_mut().map(|x| TensorMut::new(x, shape));
    Backward::new(&context, &attention, &batch)?.run(
        Operands::new(queries, keys, values, Tensor::new(&output, shape))
            .log_sums(Tensor::new(&log_sums, &shape[..3]))
            .seed(seed),
        Gradients::new(of_queries, of_keys, of_values, output_gradient),
    )?;
    println!("The first value's gradient begins {:?}", &gradients[2][..4]);
    Ok(())
}
