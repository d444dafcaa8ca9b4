//! An argument that does not fit is named.

use std::fmt::Debug;

use candle_core::{DType, Device, IndexOp, Result, Var};
use orihon_candle::{Batch, Cache, CacheShape, Options, attention, ragged_attention};

use super::caches::pool;
use super::numbers;

#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, cause: &str) {
    let error = result.expect_err(cause).to_string();
    assert!(error.contains(cause), "{error:?} does not say {cause:?}");
}

#[test]
fn attention_names_it() -> Result<()> {
    let (x, plain) = (numbers((2, 3, 4, 8), 0), Options::new());
    let with = |options: Options| attention(&x, &x, &x, &options);
    refused(attention(&x.i(0)?, &x, &x, &plain), "queries: expected 4 axes");
    refused(attention(&x, &x.to_dtype(DType::F64)?, &x, &plain), "keys: the type f64");
    refused(
        attention(&x, &x, &x.to_dtype(DType::F16)?, &plain),
        "values: expected the queries' type f32",
    );
    refused(attention(&x, &x, &x.i((.., ..2))?, &plain), "values: expected the shape");
    refused(
        ragged_attention(&x.i(0)?, &x.i(0)?, &x.i(0)?, &[(2, 3)], &plain),
        "lengths: they add up to (2, 3)",
    );
    refused(with(plain.clone().dropout(1.0, 0)), "dropout must be");
    refused(with(plain.clone().mask(&numbers((3, 3), 0))), "mask: expected 4 axes");
    refused(
        with(plain.clone().mask(Var::from_tensor(&numbers((1, 1, 3, 3), 0))?.as_tensor())),
        "mask: it wants a gradient",
    );
    refused(
        with(plain.clone().alibi(Var::from_tensor(&numbers(4, 0))?.as_tensor())),
        "slopes: it wants a gradient",
    );
    refused(with(plain.clone().sinks(&numbers(3, 0))), "sinks: expected the shape");
    refused(
        with(plain.clone().mask(&numbers((1, 1, 7, 3), 0))),
        "mask: expected [3, 3] queries and keys",
    );
    Ok(())
}

#[test]
fn a_cache_names_it() -> Result<()> {
    let (blocks, token, plain) = (numbers((2, 16, 1, 8), 0), numbers((1, 1, 8), 1), Options::new());
    let (mut cache, batch) =
        (Cache::new(&blocks, &blocks.copy()?)?, Batch::paged(16, [(1, 1, [0])]));
    refused(Cache::new(&blocks, &blocks.i(..1)?), "values: expected the keys' blocks");
    refused(
        cache.store(&[0], &token, &numbers((1, 1, 9), 0)),
        "values: expected the shape [1, 1, 8]",
    );
    refused(cache.store(&[32], &token, &token), "32");
    refused(Cache::new(&blocks, &blocks.clone()), "values: they are the keys' own numbers");
    refused(Cache::new(&blocks, &token.broadcast_as((2, 16, 1, 8))?), "values: a cache needs");
    refused(cache.resize(1), "only a cache from `Cache::growing`");
    refused(cache.attend_latent(&token, &batch, &plain), "needs a `scale`");
    refused(
        cache.swap_blocks(&mut Cache::new(&blocks.copy()?, &blocks)?, &[(0, 1)]),
        "target: it shares its storage",
    );
    let tracked = cache.attend(Var::from_tensor(&token)?.as_tensor(), &batch, &plain)?;
    refused(tracked.sum_all()?.backward(), "has no backward pass");
    // Tokens from the cache's own storage must not wait for its lock.
    cache.store(&[20], &blocks.i((0, ..1))?, &token)?;

    let growing = |shape| Cache::growing(&pool(&Device::Cpu, 1 << 20), &Device::Cpu, shape, 4);
    refused(
        growing(CacheShape::new(DType::F16, 10, 1, 8)),
        "shape: a block has 8, 16, 32 or 64 slots",
    );
    refused(
        growing(CacheShape::new(DType::F8E4M3, 16, 1, 8))?.store(&[0], &token, &token),
        "needs its `scale`",
    );
    let in_fp8 = |values| growing(CacheShape::new(DType::F8E4M3, 16, 1, 8))?.scales(1.0, values);
    refused(in_fp8(0.0), "scales: they must be positive");
    refused(in_fp8(1.0)?.swap_blocks(&mut in_fp8(4.0)?, &[]), "target: it has other scales");
    let sinks = Var::from_tensor(&numbers(1, 0))?;
    refused(
        cache.attend(&token, &batch, &plain.sinks(&sinks))?.sum_all()?.backward(),
        "has no backward pass",
    );
    Ok(())
}
