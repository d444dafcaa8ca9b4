//! Paged attention, and the operations of a cache.

use std::io::ErrorKind;

use candle_core::{DType, Device, Error, IndexOp, Result, Tensor};
use orihon_candle::{Batch, Cache, CacheShape, Options, Pool};

use super::bad_input::refused;
use super::{assert_close, numbers, on, unfused};

const TABLE: [u32; 3] = [5, 0, 2];

fn slots(table: &[u32], tokens: usize) -> Vec<i64> {
    (0..tokens).map(|at| i64::from(table[at / 16]) * 16 + at as i64 % 16).collect()
}

pub fn pool(device: &Device, limit: usize) -> Pool {
    Pool::new(if device.is_cuda() { "cuda" } else { "cpu" }.parse().unwrap(), limit).unwrap()
}

fn same(a: &Tensor, b: &Tensor) -> bool {
    let values = |x: &Tensor| {
        on(&Device::Cpu, DType::F32, x).flatten_all().unwrap().to_vec1::<f32>().unwrap()
    };
    values(a) == values(b)
}

pub fn check(device: &Device) -> Result<()> {
    attends(device).and_then(|()| moves_blocks(device)).and_then(|()| grows(device))
}

fn attends(device: &Device) -> Result<()> {
    let (pool, dtype, slots) = (pool(device, 64 << 20), DType::F16, slots(&TABLE, 40));
    let growing = |shape| Cache::growing(&pool, device, shape, 100);
    let both = Tensor::zeros((6, 2, 16, 2, 64), dtype, device)?;
    let in_fp8 = Tensor::zeros((2, 6, 16, 2, 64), DType::F8E4M3, device)?;
    let latents = CacheShape::new(dtype, 16, 1, 64).value_size(512);
    for (case, mut cache, [heads, key_size, value_size]) in [
        (
            "two halves of one tensor",
            Cache::new(&both.i((.., 0))?, &both.i((.., 1))?)?,
            [2, 64, 64],
        ),
        ("FP8", Cache::new(&in_fp8.i(0)?, &in_fp8.i(1)?)?.scales(0.25, 0.5)?, [2, 64, 64]),
        ("growing", growing(CacheShape::new(dtype, 16, 2, 40).value_size(24))?, [2, 40, 24]),
        ("latent", growing(latents)?, [1, 64, 512]),
    ] {
        // Quarters are exact in FP8 too.
        let [keys, values] = [key_size, value_size]
            .map(|size| (numbers((40, heads, size), size + 1) * 4.0)?.round()? / 4.0);
        let (keys, values, sinks) = (keys?, values?.neg()?, numbers(4, 2));
        cache.store(&slots, &on(device, dtype, &keys), &on(device, DType::F32, &values))?;
        let gathered = cache.gather(&slots, DType::F32)?;
        assert!(same(&gathered.0, &keys) && same(&gathered.1, &values), "{case}");

        let whole = if case == "latent" { Tensor::cat(&[&values, &keys], 2)? } else { keys };
        let queries = numbers((21, 4, whole.dim(2)?), 3);
        let batch = Batch::paged(16, [(20, 40, TABLE), (1, 17, TABLE)]);
        let options = Options::new().causal().scale(0.05).sinks(&sinks.to_device(device)?);
        let attend = if case == "latent" { Cache::attend_latent } else { Cache::attend };
        let part = |rows, keys| {
            unfused(
                [&queries.i(rows)?, &whole.i(..keys)?, &values.i(..keys)?],
                (0.05, Some(&sinks)),
                Ok,
            )
        };
        let expected = Tensor::cat(&[part(0..20, 40)?, part(20..21, 17)?], 0)?;
        assert_close(
            &attend(&cache, &on(device, dtype, &queries), &batch, &options)?,
            &expected,
            dtype,
            case,
        );
    }
    Ok(())
}

fn moves_blocks(device: &Device) -> Result<()> {
    let empty = |device| {
        let zeros = || Tensor::zeros((8, 16, 2, 8), DType::F32, device);
        Cache::new(&zeros()?, &zeros()?)
    };
    let (mut cache, mut on_host, mut back) = (empty(device)?, empty(&Device::Cpu)?, empty(device)?);
    let [keys, values] = [0, 1].map(|seed| on(device, DType::F32, &numbers((32, 2, 8), seed)));
    cache.store(&slots(&[5, 0], 32), &keys, &values)?;
    cache.copy_blocks(&[(5, 1)])?;
    cache.swap_blocks(&mut on_host, &[(1, 7), (0, 6)])?;
    on_host.swap_blocks(&mut back, &[(7, 2), (6, 3)])?;
    let gathered = back.gather(&slots(&[2, 3], 32), DType::F32)?;
    assert!(same(&gathered.0, &keys) && same(&gathered.1, &values));
    Ok(())
}

fn grows(device: &Device) -> Result<()> {
    let (pool, shape) = (pool(device, 8 << 20), CacheShape::new(DType::F32, 16, 8, 64));
    let (mut cache, block_bytes) = (Cache::growing(&pool, device, shape, 1000)?, 64 << 10);
    let (token, committed) =
        (on(device, DType::F32, &numbers((1, 8, 64), 0)), || pool.statistics().committed_bytes());
    assert_eq!(committed(), 0);
    cache.store(&[3], &token, &token)?;
    cache.store(&[64 * 16 - 1], &token, &token)?;
    assert_eq!((cache.blocks(), committed()), (64, 64 * block_bytes));
    let full = cache.store(&[200 * 16], &token, &token);
    assert!(matches!(full, Err(Error::Io(own)) if own.kind() == ErrorKind::OutOfMemory));
    refused(cache.store(&[2000; 2], &token.repeat((2, 1, 1))?, &token.repeat((2, 1, 1))?), "2000");
    refused(cache.copy_blocks(&[(65, 66)]), "no block 65 of 64");
    assert_eq!(cache.blocks(), 64);
    cache.copy_blocks(&[(0, 70)])?;
    assert!(same(&cache.gather(&[70 * 16 + 3], DType::F32)?.0, &token));
    refused(cache.store(&[i64::MAX], &token, &token), "can grow to 1000 blocks");
    cache.resize(32)?;
    assert!(committed() == 32 * block_bytes && same(&cache.gather(&[3], DType::F32)?.1, &token));
    refused(
        cache.attend(&token, &Batch::paged(16, [(1, 1, [32])]), &Options::new()),
        "block 32 of 32",
    );
    drop(cache);
    assert_eq!(committed(), 0);
    Ok(())
}
