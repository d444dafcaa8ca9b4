//! Descriptions and batches that no plan can be made for.

use orihon::attention::DataType::{Bool, F32, Fp8};
use orihon::attention::{Attention, Batch, Context, Operands, Plan, Tensor, TensorMut};

use crate::{context, refused};

fn plain() -> Attention {
    Attention::new(F32, 4, 2, 8)
}

#[test]
fn a_context_needs_a_thread() {
    refused(Context::cpu(Some(0)), "threads must be from 1");
}

#[test]
fn impossible_attention_is_refused() {
    for (attention, cause) in [
        (Attention::new(F32, 0, 1, 8), "query heads, not 0"),
        (Attention::new(F32, usize::MAX, 1, 8), "from 1 to 4096 query heads"),
        (Attention::new(F32, 4, 3, 8), "cannot share 3 key heads"),
        (Attention::new(F32, 4, 0, 8), "cannot share 0 key heads"),
        (Attention::new(F32, 4, 2, 0), "a query has 1 to 512 columns, not 0"),
        (Attention::new(F32, 4, 2, 513), "a query has 1 to 512 columns, not 513"),
        (plain().value_size(0), "a value has 1 to 512 columns, not 0"),
        (Attention::latent(F32, 4, 512, 65, 1.0), "1 to 576 columns, not 577"),
        (Attention::latent(F32, 4, 520, 8, 1.0), "1 to 512 columns, not 520"),
        (Attention::latent(F32, 4, 8, usize::MAX, 1.0), "1 to 576 columns"),
        (Attention::latent(F32, 4, 64, 0, 1.0), "no rotary part"),
        (Attention::new(Fp8, 4, 2, 8), "queries are f32, f16 or bf16, not fp8"),
        (plain().kv_type(Bool), "cannot be bool"),
        (plain().mask(Fp8), "a mask is bool"),
        (plain().softcap(1e9), "softcap is at most 1000"),
        (plain().scale(0.0), "scale must be positive"),
        (plain().scale(f32::NAN), "scale must be positive"),
        (plain().softcap(-1.0), "softcap must be positive"),
        (plain().softcap(f32::INFINITY), "softcap must be positive and finite"),
    ] {
        refused(Plan::new(&context(), &attention, &Batch::dense(1, 1, 1)), cause);
    }
}

#[test]
fn impossible_batches_are_refused() {
    for (batch, cause) in [
        (Batch::paged(12, [(1, 1, [0])]), "8, 16, 32 or 64 keys, not 12"),
        (Batch::paged(0, [(1, 1, [0])]), "8, 16, 32 or 64 keys, not 0"),
        (Batch::paged(8, [(1, 8, [0]), (1, 9, [1])]), "sequence 1 has 9 keys, but only 1 blocks"),
        (Batch::padded(1, 8, [8, 9]), "sequence 1 has 9 keys, but room for 8"),
        (Batch::dense(usize::MAX, 1, 1), "up to 1048576 sequences"),
        (Batch::dense(2, 1, usize::MAX), "at sequence 0 the batch passes the limit"),
        (Batch::ragged([(1, 1), (usize::MAX, 1)]), "at sequence 1 the batch passes the limit"),
    ] {
        refused(Plan::new(&context(), &plain(), &batch), cause);
    }
    let (wide, long) = (Attention::new(F32, 4096, 1, 8), Batch::dense(1, 1 << 20, 1));
    refused(Plan::new(&context(), &wide, &long), "tokens times 4096 heads");
}

static ONES: [f32; 1024] = [1.0; 1024];

/// One query on a cache of two blocks, with a mask of `keys`.
fn run(plan: &mut Plan, keys: usize) -> orihon::Result<()> {
    let (queries, cache) = (Tensor::new(&ONES, &[4, 8]), Tensor::new(&ONES, &[2, 8, 2, 8]));
    let mut output = [0.0; 32];
    let operands = Operands::new(queries, cache, cache, TensorMut::new(&mut output, &[4, 8]));
    plan.run(operands.mask(Tensor::new(&ONES, &[keys])))
}

#[test]
fn a_plan_does_not_run_its_old_batch_after_an_update_is_refused() {
    let batch = Batch::paged(8, [(1, 3, [0])]);
    let mut plan = Plan::new(&context(), &plain().mask(F32), &batch).unwrap();
    refused(plan.update(&Batch::paged(16, [(1, 3, [0])])), "blocks of 8 keys, not of 16");
    refused(plan.update(&Batch::ragged([(1, 3)])), "blocks of 8 keys");
    refused(plan.update(&Batch::paged(8, [(2, 30, [0])])), "only 1 blocks");
    refused(run(&mut plan, 3), "its last update failed");
    plan.update(&batch).and_then(|_| run(&mut plan, 3)).unwrap();
}

#[test]
fn an_update_allows_a_replay_only_within_the_tensors_of_the_last_run() {
    let batch = |keys, block| Batch::paged(8, [(1, keys, [0, block])]);
    for (keys, block, fits) in [(12, 1, true), (13, 1, false), (12, 2, false)] {
        let mut plan = Plan::new(&context(), &plain().mask(F32), &batch(3, 1)).unwrap();
        run(&mut plan, 12).unwrap();
        assert_eq!(plan.update(&batch(keys, block)), Ok(fits), "{keys} keys, block {block}");
    }
}
