//! What attention on the CPU allocates. It is one test, since the counts are of the whole process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use orihon::attention::DataType::{self, Bf16, Bool, F16, F32, Fp8};
use orihon::attention::{
    Attention, Backward, Batch, Context, Gradients, Operands, Plan, Tensor, TensorMut,
};

const LENGTHS: [usize; 3] = [512, 1024, 2048];
const SIZE: usize = 8;
/// For lists that grow in steps. One bit for each pair of query and key would be three times this.
const SLACK_BYTES: usize = 64 << 10;

/// All bytes that were ever asked for.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Form {
    Dense,
    Ragged,
    Paged,
    Latent,
}

#[derive(Debug, Clone, Copy)]
struct Variant {
    form: Form,
    /// Of queries, and of the cache.
    types: [DataType; 2],
    /// With a mask come all other options of the scores.
    mask: Option<DataType>,
}

fn allocated_by<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = ALLOCATED.load(Relaxed);
    (work(), ALLOCATED.load(Relaxed) - before)
}

impl Variant {
    fn attention(&self) -> Attention {
        let attention = match self.form {
            Form::Latent => Attention::latent(self.types[0], 2, SIZE, SIZE, 1.0),
            _ => Attention::new(self.types[0], 2, 1, SIZE),
        };
        let with_all = |plain: Attention, mask| {
            plain
                .mask(mask)
                .window(900, 0)
                .softcap(30.0)
                .alibi()
                .sinks()
                .deterministic()
                .allow_fp8()
        };
        self.mask.into_iter().fold(attention.kv_type(self.types[1]), with_all)
    }

    /// What a new context's plan takes. Its runs, the first too, have to take nothing.
    fn planned_bytes(&self, tokens: usize, keys: usize) -> usize {
        let (batch, cache) = match self.form {
            Form::Dense => (Batch::dense(1, tokens, keys), [1, keys, 1, SIZE]),
            Form::Ragged => (Batch::ragged([(tokens, keys)]), [1, keys, 1, SIZE]),
            Form::Paged | Form::Latent => {
                let table = Vec::from_iter(0..keys as u32 / 16);
                (Batch::paged(16, [(tokens, keys, table)]), [keys / 16, 16, 1, SIZE])
            }
        };
        // A second thread would allocate as it starts, at a time of its own.
        let context = Context::cpu(Some(1)).unwrap();
        let (mut plan, bytes) =
            allocated_by(|| Plan::new(&context, &self.attention(), &batch).unwrap());

        // These bytes are a small number in every type.
        let numbers = vec![0x3030_3030u32; keys * 4 * SIZE];
        let input = |of, shape: &[usize]| {
            Tensor::from_bytes(of, bytemuck::cast_slice(&numbers), shape).scale(1.0)
        };
        let (mut output, mut log_sums) = (numbers.clone(), vec![0.0; tokens * 2]);
        let query_size = if self.form == Form::Latent { 2 * SIZE } else { SIZE };
        let ((), running) = allocated_by(|| {
            let (queries, cache) =
                (input(self.types[0], &[tokens, 2, query_size]), input(self.types[1], &cache));
            let output = bytemuck::cast_slice_mut(&mut output);
            let output = TensorMut::from_bytes(self.types[0], output, &[tokens, 2, SIZE]);
            let mut operands = Operands::new(queries, cache, cache, output)
                .log_sums(TensorMut::new(&mut log_sums, &[tokens, 2]));
            if let Some(mask) = self.mask {
                let by_head = input(F32, &[2]);
                operands = operands.mask(input(mask, &[keys])).slopes(by_head).sinks(by_head);
            }
            plan.run(operands).unwrap();
        });
        assert_eq!(running, 0, "{self:?} allocates in a run of {tokens} queries on {keys} keys");
        assert!(log_sums.iter().all(|log_sum| *log_sum > 0.0), "{self:?} did not run");
        bytes
    }
}

/// What both plans of a step take, as a share of its inputs, output and their gradients.
fn share_of_training_plans(tokens: usize) -> f64 {
    let (context, batch) = (Context::cpu(Some(1)).unwrap(), Batch::dense(1, tokens, tokens));
    let (attention, shape) =
        (Attention::new(F32, 1, 1, 32).causal().dropout(0.1), &[tokens, 1, 32]);
    let ((mut plan, mut backward), bytes) = allocated_by(|| {
        let forward = Plan::new(&context, &attention, &batch).unwrap();
        (forward, Backward::new(&context, &attention, &batch).unwrap())
    });
    let [numbers, mut output, mut log_sums] = [32, 32, 1].map(|size| vec![0.5; tokens * size]);
    let (mut gradients, input) =
        ([(); 3].map(|()| vec![0.0; tokens * 32]), Tensor::new(&numbers, shape));
    let ((), running) = allocated_by(|| {
        let operands = Operands::new(input, input, input, TensorMut::new(&mut output, shape));
        plan.run(operands.log_sums(TensorMut::new(&mut log_sums, &shape[..2])).seed(0)).unwrap();
        let operands = Operands::new(input, input, input, Tensor::new(&output, shape));
        let [queries, keys, values] = gradients.each_mut().map(|own| TensorMut::new(own, shape));
        let operands = operands.log_sums(Tensor::new(&log_sums, &shape[..2])).seed(0);
        backward.run(operands, Gradients::new(queries, keys, values, input)).unwrap();
    });
    assert!(running == 0 && gradients[2][0] > 0.0, "a training step allocates {running} bytes");
    bytes as f64 / (8 * size_of_val(&numbers[..])) as f64
}

#[test]
fn runs_allocate_nothing_and_plans_grow_no_faster_than_their_lengths() {
    for (form, types, mask) in [
        (Form::Dense, [F32, F32], None),
        (Form::Dense, [Bf16, Bf16], Some(Bool)),
        (Form::Ragged, [F16, F16], Some(F32)),
        (Form::Paged, [Bf16, Fp8], None),
        (Form::Paged, [F32, Bf16], Some(Bf16)),
        (Form::Latent, [Bf16, Bf16], None),
    ] {
        let variant = Variant { form, types, mask };
        variant.planned_bytes(1, 20_000);
        let bytes @ [small, middle, large] = LENGTHS.map(|n| variant.planned_bytes(n, n));
        let linear = middle + 2 * middle.saturating_sub(small);
        assert!(small > 0 && large <= linear + SLACK_BYTES, "{variant:?}: {bytes:?}");
    }
    let share = share_of_training_plans(16_384);
    println!("At 16,384 tokens a training step's plans take {share:.2} of its tensors' memory.");
    assert!(share < 0.5);
}
