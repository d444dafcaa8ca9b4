//! Causal attention on a wgpu device and buffers of your own.

use orihon::attention::DataType::F32;
use orihon::attention::{Attention, Batch, Context, Operands, Plan, Tensor, TensorMut};
use pollster::block_on;
use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt, DownloadBuffer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let wanted = wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&wanted))?;
    let buffer = |numbers: &[f32]| {
        let (contents, usage) =
            (bytemuck::cast_slice(numbers), BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    };

    // Three tokens with one head of two columns. Equal keys make each output a running mean.
    let shape = [3, 1, 2];
    let (ones, output) = (buffer(&[1.0; 6]), buffer(&[0.0; 6]));
    let values = buffer(&[0.0, 6.0, 2.0, 0.0, 4.0, 3.0]);
    let context = Context::wgpu_30(&device, &queue)?;
    let attention = Attention::new(F32, 1, 1, 2).causal();
    let mut plan = Plan::new(&context, &attention, &Batch::dense(1, 3, 3))?;
    let [queries, keys, values] =
        [&ones, &ones, &values].map(|buffer| Tensor::on_wgpu_30(F32, buffer, 0, &shape));
    plan.run(Operands::new(queries, keys, values, TensorMut::on_wgpu_30(F32, &output, 0, &shape)))?;

    let (sender, result) = std::sync::mpsc::channel();
    DownloadBuffer::read_buffer(&device, &queue, &output.slice(..), move |read| {
        _ = sender.send(read.map(|bytes| bytemuck::pod_collect_to_vec::<u8, f32>(&bytes)));
    });
    device.poll(wgpu::PollType::wait_indefinitely())?;
    let means = result.recv()??;
    println!("{means:?} on {context}");
    assert!(means.iter().zip([0.0, 6.0, 1.0, 3.0, 2.0, 3.0]).all(|(a, b)| (a - b).abs() < 1e-5));
    Ok(())
}
